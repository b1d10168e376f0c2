"""The cache-blocked matrix product that the matmul and direct convolution templates share."""
