"""Writes a folder with all that a C program needs to run a model.

`folder.py` gathers the files. The C sources here are the same in every bundle, and
`model_header.py` writes the one header that describes the model to them.
"""
