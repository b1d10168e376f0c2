"""Serves any expression on a CPU, with TVM's own sketches."""
