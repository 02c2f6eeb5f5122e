"""For samplers that run chains of their own, from Python: to move particles, or to measure how fast one mixes."""

from ppl.engine import plan
from ppl.engine.chain import Chain, warm_up
from ppl.engine.pilot import Pilot, spread_out
from ppl.engine.plan import Plan

__all__ = ["Chain", "Pilot", "Plan", "plan", "spread_out", "warm_up"]
