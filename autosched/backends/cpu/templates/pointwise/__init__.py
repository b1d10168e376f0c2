"""Holds the template for 1x1 convolution from NCHW to NCHW."""
