"""Holds the templates for tiled convolutions and matrix products."""
