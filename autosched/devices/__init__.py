"""Describes the hardware that kernels are built for."""
