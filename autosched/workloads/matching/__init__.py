"""Finds the operator with a template that an expression is, when it is all of one."""
