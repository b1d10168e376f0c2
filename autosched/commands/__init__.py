"""Holds one plain function for each command, which the CLI and the Python interface both call."""
