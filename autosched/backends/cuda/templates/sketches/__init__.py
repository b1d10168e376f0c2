"""Serves any expression on a GPU, with TVM's own sketches."""
