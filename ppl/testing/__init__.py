"""The conformance kit for samplers."""

from ppl.testing.conformance import ConformanceError, check_sampler

__all__ = ["ConformanceError", "check_sampler"]
