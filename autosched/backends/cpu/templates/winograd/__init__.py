"""Holds the template for Winograd convolution."""
