"""Ranks schedules that have not been measured."""
