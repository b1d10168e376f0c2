"""The CUDA back end: templates that write CUDA text, which NVRTC builds."""
