"""Reads other tools' tuning logs, and writes kernels for them."""
