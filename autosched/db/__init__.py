"""Keeps the kernel DB: one SQLite file that holds every trial."""
