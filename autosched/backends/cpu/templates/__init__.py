"""Holds the CPU's templates. Each `space.py` leaves TVM unloaded, and each `code.py` needs it."""
