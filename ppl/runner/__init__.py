"""The runner: from a call of `sample` to its result.

`sampling` checks the arguments into a `Job`. A `Layout` says what is stored, and a `Run` advances the chains in
rounds on one of the `executors`, writing their `recording` to `storage`. `review` decides when to stop and what to
warn of, and `results` builds the InferenceData.
"""

from ppl.runner.precision import Precision
from ppl.runner.sampling import read_checkpoint, sample

__all__ = ["Precision", "read_checkpoint", "sample"]
