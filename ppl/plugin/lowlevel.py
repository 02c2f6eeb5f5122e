"""For kernels that work on raw memory: addresses, vector instructions and threads."""

from ppl.compiler.program import invoke
from ppl.native import simd
from ppl.native.bits import trailing_zeros
from ppl.native.failure import Control
from ppl.native.jit import entry, intrinsic
from ppl.native.memory import address, address_of, aligned, aligned_copy, call, copy_bytes, pointer
from ppl.native.random import new_stream, xoshiro
from ppl.native.record import compile_for
from ppl.native.simd import VECTOR_WIDTH, load_vector, padded, store_vector, sum_vector, zero_vector
from ppl.native.team import Team, in_parallel

__all__ = [
    "VECTOR_WIDTH",
    "Control",
    "Team",
    "address",
    "address_of",
    "aligned",
    "aligned_copy",
    "call",
    "compile_for",
    "copy_bytes",
    "entry",
    "in_parallel",
    "intrinsic",
    "invoke",
    "load_vector",
    "new_stream",
    "padded",
    "pointer",
    "simd",
    "store_vector",
    "sum_vector",
    "trailing_zeros",
    "xoshiro",
    "zero_vector",
]
