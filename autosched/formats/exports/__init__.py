"""Writes kernels for NNFusion, and as plain CUDA. Start at export.py."""
