"""Holds the template for depthwise convolution and pooling."""
