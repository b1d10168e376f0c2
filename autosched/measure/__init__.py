"""Builds, checks and times schedules."""
