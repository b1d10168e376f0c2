"""Holds the templates for pooling, elementwise, reduction and concat kernels."""
