"""The plugin interface: the names that docs/plugins.md documents. Its submodules serve special kinds of sampler."""

# mypy: implicit-reexport
from ppl.engine.kernel import (
    OK,
    acceptance_probability,
    log_density,
    log_density_and_gradient,
    log_likelihood,
    metropolis,
    stopped,
)
from ppl.engine.registry import find_sampler
from ppl.engine.sampler import Assigned, Kernel, Sampler, SamplerSpec, State
from ppl.engine.sweep import Sweep, adapt, advance, diverged, reports
from ppl.engine.target import Target
from ppl.lowering.discrete.forms import FormState, Pairwise, refresh_form
from ppl.native.failure import Callback
from ppl.native.jit import inline, jit
from ppl.native.memory import Array
from ppl.native.random import Stream, below, exponential, normal, random_bits, uniform
from ppl.native.record import Handle, Record, Workspace
from ppl.plugin.discrete import pairwise
from ppl.plugin.wrapping import Copies, Wrapper, copy_all
