"""Holds the template that does a convolution or a dense layer as one product of matrices."""
