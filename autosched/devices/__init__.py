"""Descriptions of the hardware that kernels are built for."""
