"""Operators as frozen values, and the kernel lists that name them."""
