"""Holds the templates for INT8 and BF16, which work on tensors with their channels last."""
