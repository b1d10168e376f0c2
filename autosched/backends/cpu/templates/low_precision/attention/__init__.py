"""Holds the template for attention, which keeps only a few rows of scores at a time."""
