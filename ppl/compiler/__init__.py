"""The compiler: an expression graph to fused, vectorised machine code, through LLVM."""

from ppl.compiler import ode as ode  # It and `recursion`, which it imports, register the code for loops.
