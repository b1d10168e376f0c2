"""Wraps what the operating system provides: files, locks, processes and cores."""
