"""Holds the template for direct convolution."""
