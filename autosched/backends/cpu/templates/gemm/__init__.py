"""Holds the cache-blocked product that the matmul and direct convolution templates share."""
