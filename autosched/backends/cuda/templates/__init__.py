"""Holds the GPU's templates. None of them needs TVM."""
