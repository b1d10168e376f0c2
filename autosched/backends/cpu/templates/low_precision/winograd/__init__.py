"""Holds the template that does an INT8 or BF16 3x3 convolution by Winograd's algorithm."""
