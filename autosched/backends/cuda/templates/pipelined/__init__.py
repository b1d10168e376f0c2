"""Holds the pipelined product on tensor cores, for TF32, FP16, BF16 and INT8.

Start at `gemm.py`, which sees a convolution or a matrix product as `left` times `right`.
`blocking.py` works out what the knobs imply, and `code.py` writes the main loop: `fetches.py`
copies each step's `tiles.py` into shared memory, and `instructions.py` multiplies them.
`results.py` joins a split reduction and stores. `layouts.py` arranges the factors beforehand.
"""
