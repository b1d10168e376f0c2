"""Holds the template that does an INT8 product by Strassen's algorithm."""
