"""Holds the CUDA back end, whose templates write CUDA text for NVRTC to build."""
