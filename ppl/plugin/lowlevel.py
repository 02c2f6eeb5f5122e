"""For kernels that work on raw memory: addresses, vector instructions and threads."""

from ppl.engine.kernel import evaluate
from ppl.native.failure import raise_failure
from ppl.native.jit import c_function, entry, intrinsic
from ppl.native.memory import address, address_of, aligned, aligned_copy, call, copy_bytes, pointer, poll
from ppl.native.parallel import in_parallel, new_team
from ppl.native.random import new_stream
from ppl.native.record import RecordType
from ppl.native.simd import VECTOR_WIDTH, load_vector, padded, store_vector, sum_vector, zero_vector
