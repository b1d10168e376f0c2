"""Checks and times what compile has built, so that nothing wrong or slower gets out.

Start at `check.py`. It takes its inputs from `random_samples.py` or `sample_file.py`, and has
`reference.py` judge each output by the rules of `comparison.py`. A value that fails goes to
`second_opinions.py`, and if it still fails, `culprit.py` finds the node to blame.
For a model with ranges, `sizes.py` picks the sizes of the samples.

A low-precision model is judged by `accuracy.py`, against the models of `yardsticks.py`.
`overflow.py` finds what FP16 cannot hold, and `opponent.py` the library to time the model beside.
"""

from autosched.compile.guard.random_samples import random_inputs
from autosched.compile.guard.reference import Reference
from autosched.compile.guard.running import Running

__all__ = ["Reference", "Running", "random_inputs"]
