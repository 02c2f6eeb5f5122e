"""The runner: chains, seeds, warm-up, storage and progress."""

from ppl.runner.sampling import sample

__all__ = ["sample"]
