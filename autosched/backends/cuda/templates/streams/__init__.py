"""Pooling, elementwise, reduction and concat kernels."""
