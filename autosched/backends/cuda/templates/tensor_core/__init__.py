"""Holds the template for convolutions and matrix products on tensor cores."""
