"""Holds all that is particular to a kind of device. Other code reaches it through `registry`."""
