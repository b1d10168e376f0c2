"""Chooses what to measure. Start reading at loop.py."""
