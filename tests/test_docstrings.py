"""Every public name has a docstring that mentions its arguments."""

import inspect
import re

import ppl

MODULES = ppl, ppl.diagnostics, ppl.finite, ppl.gp, ppl.plots, ppl.plugin, ppl.samplers, ppl.testing
RETURNED = {"Calibration", "Enumeration", "Estimate", "Mode", "Model", "Tensor"}
RETURNED |= {"FormState", "Handle", "Pairwise", "Record", "Target", "Workspace"}
"""Classes that users receive or subclass, and do not call."""
KERNEL_ARGUMENTS = {"copies", "form", "log_ratio", "position", "rng", "sweep", "sweeps", "target", "tune"}
"""They mean the same throughout `ppl.plugin`, and docs/api/plugin.md describes them once."""


def public_names():
    for module in MODULES:
        for name in getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"]):
            item = getattr(module, name)
            if callable(item) and item.__module__.startswith("ppl."):
                yield module, name, item


def unmentioned(module, name, item):
    if not item.__doc__:
        return ["a docstring"]
    text = item.__doc__ + ((item.__init__.__doc__ or "") if inspect.isclass(item) else "")
    is_called = name not in RETURNED and not (inspect.isclass(item) and issubclass(item, Exception))
    arguments = set(inspect.signature(item).parameters) if is_called else set()
    arguments -= KERNEL_ARGUMENTS if module is ppl.plugin else set()
    return sorted(argument for argument in arguments if not re.search(rf"\b{argument}\b", text))


def test_public_names_describe_their_arguments():
    found = {
        f"{module.__name__}.{name}": unmentioned(module, name, item) for module, name, item in public_names()
    }
    assert {"ppl.sample", "ppl.gp.hilbert", "ppl.plugin.uniform"} <= found.keys()
    assert {name: gaps for name, gaps in found.items() if gaps} == {}
