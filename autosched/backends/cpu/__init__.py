"""Holds the CPU back end, whose templates write lowered TIR for LLVM to build."""
