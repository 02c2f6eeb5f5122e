"""The plugin interface: all that a sampler needs, and all that the built-in ones use."""

from ppl.native.jit import entry, inline, intrinsic, jit
from ppl.native.memory import Array, address, address_of, aligned, aligned_copy, call, copy_bytes, pointer
from ppl.native.random import Stream, below, exponential, new_stream, normal, random_bits, uniform
from ppl.native.record import Record
from ppl.plugin.assignment import Assigned, assign
from ppl.plugin.forms import *
from ppl.plugin.kernel import OK, advance, evaluate, log_density, log_density_and_gradient, stopped
from ppl.plugin.paths import *
from ppl.plugin.proposals import *
from ppl.plugin.registry import builtin, find_sampler, list_samplers, register
from ppl.plugin.sampler import Kernel, Sampler, SamplerSpec, State
from ppl.plugin.sites import *
from ppl.plugin.sweep import Sweep, adapt, reports
from ppl.plugin.target import Part, Pointer, Target
