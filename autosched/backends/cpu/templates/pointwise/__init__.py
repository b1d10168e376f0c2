"""1x1 convolution from NCHW to NCHW."""
