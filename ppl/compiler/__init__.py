"""The compiler: an expression graph to fused, vectorised machine code, through LLVM."""

from ppl.compiler import recursion as recursion  # It registers how loops with a body are written.
