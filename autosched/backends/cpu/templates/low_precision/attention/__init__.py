"""Holds the template for BF16 attention, which keeps only a few rows of scores at a time."""
