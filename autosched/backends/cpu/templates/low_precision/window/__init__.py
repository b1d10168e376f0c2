"""Holds the template for depthwise convolution and pooling in INT8 and BF16."""
