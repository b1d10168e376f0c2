"""The CPU back end: templates that write lowered TIR, which LLVM builds."""
