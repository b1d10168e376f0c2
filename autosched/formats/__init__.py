"""Other tools' files: tuning logs in, kernels out."""
