"""Holds the templates of group normalization, resizing and depth to space."""
