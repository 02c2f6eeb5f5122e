"""The plugin interface, as docs/plugins.md documents it."""

from ppl.engine.assignment import Assigned
from ppl.engine.kernel import OK, advance, log_density, log_density_and_gradient, stopped
from ppl.engine.registry import find_sampler, list_samplers, register
from ppl.engine.sampler import Kernel, Sampler, SamplerSpec, State
from ppl.engine.sweep import Sweep, adapt, reports
from ppl.engine.target import Target
from ppl.lowering.discrete.forms import Pairwise, refresh_form
from ppl.lowering.discrete.pairs import pairwise
from ppl.native.failure import Callback
from ppl.native.jit import inline, jit
from ppl.native.memory import Array
from ppl.native.random import Stream, below, exponential, normal, random_bits, uniform
from ppl.native.record import Record
from ppl.plugin.auxiliary import Copies, copy_all
