"""For a move of a whole field, such as a reflection, that must treat each of its independent copies by itself."""

from ppl.engine.target import Target
from ppl.lowering.copies import count_copies, log_densities
from ppl.native.record import Handle

__all__ = ["copy_log_densities", "independent_copies"]


def independent_copies(target: Target) -> int:
    """How many parts of a block are independent, given the other blocks: its copies, unless something joins them.

    Part k is the k-th of that many equal stretches of each of its variables.
    """
    return count_copies(target.replica.density, target.names)


def copy_log_densities(target: Target) -> Handle:
    """For `invoke(handle, position, out)`, which writes the log-density of each of the `independent_copies`."""
    return target.replica.bind(log_densities(target.replica.density, target.names))
