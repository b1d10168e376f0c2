"""Reads the logs of TVM's three tuners into our own knobs. Start at importer.py."""
