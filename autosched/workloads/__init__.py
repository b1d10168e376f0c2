"""Holds operators as frozen values, and reads the kernel lists that name them."""
