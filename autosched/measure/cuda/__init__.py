"""Measuring on a GPU. Only `nvrtc` builds; the rest needs NumPy and the driver bindings alone."""
