"""The GPU's templates. None of them needs TVM."""
