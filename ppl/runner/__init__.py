"""The runner: chains, seeds, warm-up, storage and progress."""

from ppl.runner.precision import Precision
from ppl.runner.sampling import read_checkpoint, sample

__all__ = ["Precision", "read_checkpoint", "sample"]
