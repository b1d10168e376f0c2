"""Defines schedule spaces: the knobs of each template, and the code that a schedule stands for."""
