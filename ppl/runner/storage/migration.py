"""Checkpoints of ppl 0.1.0, which hold hashes in place of probes, and values on the samplers' scale alone."""

import ast
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ppl.distributions.supports import Circle
from ppl.engine.sampler import SamplerSpec
from ppl.expressions.graph.node import value_of
from ppl.lowering.density import density_of
from ppl.lowering.replica import Replica
from ppl.lowering.space import space_of
from ppl.native.memory import Array
from ppl.runner.job import Job
from ppl.runner.layout import Average
from ppl.runner.storage import identity, probes
from ppl.runner.storage.checkpoint import Checkpoint
from ppl.runner.storage.identity import OtherRun

_DEFAULT_SAMPLERS = ("NUTS", "Gibbs", "FieldSampler", "Exchange")


def require_same_hashes(stored: Checkpoint, job: Job, spec: SamplerSpec) -> None:
    """Compare what 0.1.0 hashed exactly. Real numbers are left to the log-densities, which allow for rounding."""
    hashes, labels, model = stored.about["fingerprint"], dict(stored.about["labels"]), job.model
    identity.require_same_names(hashes["variables"], model.variables)
    for name, variable in model.variables.items():
        kind, shape, dims, *options = identity.declaration(model, name)
        if hashes["variables"][name] != _hash(
            [kind, shape, dims, [*map(labels.get, variable.dims)], *options]
        ):
            raise OtherRun(f"another model: {name!r} differs")
    for name, data in model.observed.items():
        values = value_of(data)
        if hashes["data"].get(name) != _hash(values) and np.array_equal(values, np.rint(values), True):
            raise OtherRun(f"other data for {name!r}")
    settings = {name: repr(getattr(job, name)) for name in identity.SETTINGS}
    identity.require_same_settings(hashes["settings"], settings)
    if _chose_other_samplers(stored, job, spec):
        raise OtherRun("other samplers, or other settings of them")
    if hashes["init"] != _hash(list(job.inits)):
        raise OtherRun("another init")


def _chose_other_samplers(stored: Checkpoint, job: Job, spec: SamplerSpec) -> bool:
    """By the samplers' `repr`: whether a variable has one of another class, or with another value of a setting."""
    blocks = [(own["variables"], *own["sampler"].partition("(")[::2]) for own in _blocks(stored)]
    plain = stored.about["fingerprint"]["samplers"] == _hash(
        [[names, [kind, {}]] for names, kind, _ in blocks]
    )
    chosen = {type(sampler) for sampler in identity.chosen_samplers(spec).values()}
    now = {name: sampler for names, sampler in job.assigned for name in names}
    then = ((name, kind, text) for names, kind, text in blocks for name in names)
    for sampler, kind, settings in ((now[name], kind, text) for name, kind, text in then if name in now):
        if kind != type(sampler).__name__:
            exists = any(identity.is_defined(module, kind) for module in ("ppl.samplers", sampler.__module__))
            if exists and (type(sampler) in chosen or kind not in _DEFAULT_SAMPLERS):
                return True
            continue
        for name, text in re.findall(r"(\w+)=([\w.+'-]+)[,)]", re.sub(r"\w+\(.*\)(?=.)", "", settings)):
            value = getattr(sampler, name, None)
            new_default = plain and repr(value) == repr(getattr(type(sampler), name, None))
            if hasattr(sampler, name) and repr(value) != text and not new_default:
                return True
    return False


def _blocks(stored: Checkpoint) -> Any:
    return json.loads(stored.about["attrs"]["samplers"])


def last_values(stored: Checkpoint, job: Job) -> Iterator[dict[str, Array]]:
    """Where each chain stopped, on the user's scale. The log-density there must be the stored one.

    Every transform of 0.1.0 is still in use but that of angles, which it wound round the real line.
    """
    model = job.model
    angles = [name for name, prior in model.priors.items() if isinstance(prior.dist.support, Circle)]
    wound = [name for name in angles if name not in job.density.space.untransformed]
    space = space_of(model, [*job.density.space.untransformed, *angles])
    replica = Replica(density_of(space), [name for block in _blocks(stored) for name in block["variables"]])
    tolerance = max(probes.TOLERANCE * 10, probes.tolerance_across_releases(model))
    for chain, (saved, then) in enumerate(zip(stored.state["chains"], stored.state["log_densities"])):
        replica.reals[:], replica.codes[:] = saved["sweep"]["sweep"][0]["list"][:2]
        now = 0.0
        for turned in (replica[name] for name in wound):
            weights = -np.logaddexp(0, turned - math.pi) - np.logaddexp(0, -turned - math.pi)
            now += np.sum(weights + math.log1p(-math.exp(-math.tau)))
            turned -= math.tau * np.rint(turned / math.tau)
        now += replica.bind(replica.density.total())()
        if not np.isclose(then, now, tolerance, tolerance):
            raise OtherRun(
                f"another model or other data: where chain {chain} stopped, the log-density was {then!r} and is "
                f"now {float(now)!r}"
            )
        yield replica.user_values()


def averages(stored: Checkpoint) -> Iterator[Average]:
    """0.1.0 stored flat sums. Their shapes and a field's values are found by trying the likely ones on its hash."""
    hashes, labels = stored.about["fingerprint"], dict(stored.about["labels"])
    columns = {column.name: column for track in stored.tracks.values() for column in track.columns}
    names = ast.literal_eval(hashes["settings"]["average"])
    for name, sums in zip(names, stored.state["chains"][0]["arrays"][2:]):
        size, count = sums.shape[-1], len(sums) if sums.ndim == 2 else 0
        kinds = ["field"] if count else ["prior", "derived", "energy"]
        levels = {tuple(range(count)), tuple(range(1, count + 1)), {2: (-1, 1), 3: (-1, 0, 1)}.get(count, ())}
        axes = [columns[name][3:]] if name in columns else _axes(name, size, labels)
        for (shape, dims), kind, values, noncentred in itertools.product(axes, kinds, levels, (False, True)):
            declared = [kind, shape, dims, [*map(labels.get, dims)], values, noncentred]
            if _hash(declared) == hashes["variables"][name]:
                yield Average(name, shape, dims, np.array(values) if count else None)
                break
        else:
            codes = np.array([f"code {k}" for k in range(count)]) if count else None
            yield Average(name, (size,), (f"{name}_element",), codes)


def _axes(name: str, size: int, labels: Mapping[str, Array]) -> Iterator[tuple[Any, Any]]:
    """Each shape of this size with up to three axes, with each way to name them."""
    lengths = (np.flatnonzero(size % np.arange(1, size + 1) == 0) + 1).tolist()
    for ndim in range(4):
        for shape in (shape for shape in itertools.product(lengths, repeat=ndim) if math.prod(shape) == size):
            names = [
                [f"{name}_dim_{k}", *(dim for dim in labels if len(labels[dim]) == length)]
                for k, length in enumerate(shape)
            ]
            yield from ((shape, dims) for dims in itertools.product(*names))


def _hash(value: Any) -> str:
    """The digest of 0.1.0, for plain data."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        data = repr(value.shape).encode() + np.ascontiguousarray(value, "<f8").tobytes()
    elif isinstance(value, np.ndarray):
        return _hash([str(item) for item in value.flat])
    elif isinstance(value, dict):
        return _hash(sorted(_hash(item) for item in value.items()))
    elif isinstance(value, list | tuple):
        data = ",".join(map(_hash, value)).encode()
    else:
        return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
    return hashlib.sha256(data).hexdigest()[:32]
