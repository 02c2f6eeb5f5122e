"""The compiler: an expression graph to fused, vectorised machine code, through LLVM."""
