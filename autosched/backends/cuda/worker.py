"""Runs a GPU's candidates, which come already built, in a process of their own."""

from autosched.backends.cuda.measurer import GpuMeasurer
from autosched.measure.worker import serve

if __name__ == "__main__":
    serve(GpuMeasurer)
