"""The No-U-Turn sampler: its tree, its integrator, its metric and their tuning."""

from ppl.samplers.nuts.sampler import NUTS

__all__ = ["NUTS"]
