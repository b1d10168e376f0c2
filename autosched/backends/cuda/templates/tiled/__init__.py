"""Tiled convolutions and matrix products."""
