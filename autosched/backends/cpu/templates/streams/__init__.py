"""Holds the templates for elementwise, reduction and concat kernels."""
