"""Templates for GPUs. They write CUDA text, which is timed, exported and compiled as it is."""
