"""Runs the main command from an empty DB. `benchmark kernels --budget 0` then races its kernels."""

from experiments import benchmark

if __name__ == "__main__":
    options = benchmark.parse_options(__doc__)
    print(benchmark.tune(benchmark.KERNELS, options))
