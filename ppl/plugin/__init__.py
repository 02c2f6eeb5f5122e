"""The plugin interface: all that a sampler needs, and all that the built-in ones use."""

from ppl.modeling.graphs import Graph, Lattice
from ppl.native.failure import Callback, raise_failure
from ppl.native.jit import c_function, entry, inline, intrinsic, jit
from ppl.native.memory import (
    Array,
    address,
    address_of,
    aligned,
    aligned_copy,
    call,
    copy_bytes,
    pointer,
    poll,
)
from ppl.native.parallel import in_parallel, new_team
from ppl.native.random import Stream, below, exponential, new_stream, normal, random_bits, uniform
from ppl.native.record import Record, RecordType
from ppl.native.simd import VECTOR_WIDTH, load_vector, padded, store_vector, sum_vector, zero_vector
from ppl.plugin.assignment import Assigned, assign
from ppl.plugin.auxiliary import *
from ppl.plugin.forms import *
from ppl.plugin.kernel import OK, advance, evaluate, log_density, log_density_and_gradient, stopped
from ppl.plugin.paths import *
from ppl.plugin.proposals import *
from ppl.plugin.registry import builtin, find_sampler, list_samplers, register
from ppl.plugin.sampler import Kernel, Sampler, SamplerSpec, State
from ppl.plugin.sites import *
from ppl.plugin.snapshot import restore, snapshot
from ppl.plugin.sweep import Sweep, adapt, reports
from ppl.plugin.target import Part, Pointer, Target
