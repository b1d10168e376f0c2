"""Elementwise, reduction and concat kernels."""
