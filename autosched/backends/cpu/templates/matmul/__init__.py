"""Holds the template for matrix products."""
