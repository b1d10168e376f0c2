"""Loads a compiled library and calls it, with NumPy and TVM's runtime alone.

Start at `model.py`. It reads the library's `Record` (`record.py`, `elf.py`), loads the library
(`library.py`), and checks each call against the `Signature`. `lanes.py` decides which thread
runs the call, and `virtual_machine.py` runs it.
"""
