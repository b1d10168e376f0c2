"""Turns tuning results into code that runs."""
