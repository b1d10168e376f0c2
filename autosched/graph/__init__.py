"""Finds the kernels of a Relax function. Tuning and compiling both start from plan.py."""
