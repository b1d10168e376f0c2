"""Measures on other machines, through Dask. `pool` is the tuning side, and `worker` the other."""
