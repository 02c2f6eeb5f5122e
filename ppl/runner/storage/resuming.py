"""What a commit holds of the chains, and how a later call takes them up.

A sampler's state is restored whole, and only by the code that wrote it. Any other release goes on from the
chains' values, which are stored on the user's scale, after a new warm-up.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl.engine.learning.pilot import Learnt
from ppl.engine.sampler import SamplerSpec
from ppl.modeling.joint import Model
from ppl.modeling.variables import DiscreteField
from ppl.native.memory import Array
from ppl.runner.job import Job
from ppl.runner.layout import STATS, Average, Layout
from ppl.runner.recording import Recorder
from ppl.runner.results import read_groups
from ppl.runner.storage import identity, migration, probes
from ppl.runner.storage.checkpoint import Checkpoint
from ppl.runner.storage.identity import OtherRun

PROBED_CHAINS = 2


def claim(stored: Checkpoint, layout: Layout, spec: SamplerSpec, attrs: Mapping[str, Any]) -> None:
    """Make sure that a checkpoint is new or is this run's, and describe it as this release does."""
    job, own = layout.job, identity.identity(layout.job, spec)
    if stored.about:
        try:
            _require_same_run(stored, layout, spec, own)
        except OtherRun as difference:
            raise ValueError(
                f"The checkpoint {stored.folder} was made with {difference}. Nothing in it was changed. Repeat "
                "the call that made it, or give another path to start afresh."
            ) from None
    else:
        stored.tracks = dict(layout.tracks)
    stored.incoming = layout.tracks
    stored.about = {name: getattr(job, name) for name in ("chains", "seed", "thin", "save_warmup")} | {
        "labels": list(layout.labels.items()),
        "attrs": stored.about.get("attrs", {}) | dict(attrs),
        "averages": layout.averages,
        "identity": identity.sketched(own),
    }


def _require_same_run(stored: Checkpoint, layout: Layout, spec: SamplerSpec, own: Mapping[str, Any]) -> None:
    job, model, then = layout.job, layout.job.model, stored.about.get("identity")
    if then is None:
        migration.require_same_hashes(stored, job, spec)
    else:
        identity.require_same_identity(then, own)
    identity.require_same_labels(dict(stored.about["labels"]), layout.labels)
    same_release = then is not None and then["source"] == own["source"]
    changed = None
    if then is None:
        stored.state["values"] = [_packed(model, values) for values in migration.last_values(stored, job)]
    else:
        tolerance = probes.TOLERANCE if same_release else probes.tolerance_across_releases(model)
        last = zip(stored_values(stored, model), stored.state["probes"])
        first = (
            (_with_noise(model, reals, k), found) for k, (reals, found) in enumerate(stored.state["starts"])
        )
        for point, found in (*last, *first):
            changed = changed or probes.changed_at(model, point, found, tolerance)
    if not changed and not same_release:
        groups = read_groups(stored, job.chains)
        changed = probes.changed_in_draws(model, groups.get("posterior", {}), groups.get(STATS, {}).get("lp"))
    if changed:
        raise OtherRun(f"another model or other data: what {changed!r} is computed from differs")


def chain_state(stored: Checkpoint, recorders: Sequence[Recorder], form: str) -> dict[str, Any]:
    """The chains' part of a commit. The model is probed where they are, and where they were at the first."""
    model, learnt = recorders[0].layout.job.model, recorders[0].layout.job.learnt
    values = [recorder.user_values() for recorder in recorders]
    packed = [_packed(model, own) for own in values]
    moved = bool(stored.state)  # Only a new checkpoint has no state.
    starts = stored.state.get("starts") or [
        (reals, probes.probe(model, _with_noise(model, reals, k)))
        for k, (reals, *_) in enumerate(packed[:PROBED_CHAINS])
    ]
    stored.state["starts"] = starts
    return {
        "form": form,
        "chains": [recorder.snapshot() for recorder in recorders],
        "values": packed,
        "probes": [probes.probe(model, own) for own in values[:PROBED_CHAINS] if moved],
        "starts": starts,
        "learnt": learnt and [*learnt[1:], *([name, *site] for name, site in learnt.sites.items())],
    }


def state_form(recorder: Recorder) -> str:
    """A digest of all that gives a state its meaning, from a chain that has not yet moved."""

    def outline(value: Any) -> str:
        if isinstance(value, dict):
            return " ".join(f"{key}: {outline(item)}" for key, item in value.items())
        if isinstance(value, list):  # As a set, because its length may depend on the number of threads.
            return f"[{' '.join(sorted({*map(outline, value)}))}]"
        if isinstance(value, np.ndarray):
            return f"{value.dtype.str}*{value.ndim}"
        return value if isinstance(value, str) else type(value).__name__

    blocks = [
        (names, type(sampler).__qualname__, list(getattr(sampler, "__dataclass_fields__", ())))
        for names, sampler in recorder.layout.job.assigned
    ]
    parts = [identity.source_digest(), blocks, recorder.layout.tracks, outline(recorder.snapshot())]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def restore_chains(stored: Checkpoint, recorders: Sequence[Recorder], form: str) -> bool:
    """Put the chains back as they were. If that cannot be done, return False: they must then not be run."""
    if stored.state.get("form") != form:
        return False
    model = recorders[0].layout.job.model
    for recorder, saved, then in zip(recorders, stored.state["chains"], stored.state["values"]):
        try:
            recorder.restore(saved)
        except (ValueError, TypeError, KeyError):
            return False
        now = _packed(model, recorder.user_values())
        if not probes.matches(probes.sketch(then[0]), now[0], tolerance=probes.COMPILED_TOLERANCE):
            return False  # A transform has changed.
    return True


def stored_values(stored: Checkpoint, model: Model) -> list[dict[str, Array]]:
    """Each chain's last value of each latent variable."""
    fields = [field.name for field in _discrete_fields(model)]
    return [_priors(model, reals) | dict(zip(fields, rest)) for reals, *rest in stored.state["values"]]


def stored_learnt(stored: Checkpoint | None, job: Job) -> Learnt | None:
    """What the run's pilot chain learnt, if there is a checkpoint and that fits the job's coordinates."""
    if stored is None or not stored.state.get("learnt"):
        return None
    needs_approach, is_easy, *listed = stored.state["learnt"]
    sites = {name: tuple(arrays) for name, *arrays in listed}
    shapes = {name: [array.shape for array in arrays] for name, arrays in sites.items()}
    fits = not shapes or shapes == {
        name: [node.shape for node in own] for name, own in job.density.space.site_inputs.items()
    }
    return Learnt(sites, needs_approach, is_easy) if fits else None


def stored_averages(stored: Checkpoint) -> list[Average]:
    if "averages" not in stored.about:
        return list(migration.averages(stored))
    return [Average(*fields) for fields in stored.about["averages"]]


def stored_sums(stored: Checkpoint) -> list[list[Array]]:
    """Each chain's running sum for each of the `stored_averages`."""
    count = len(stored_averages(stored))
    return [chain["arrays"][2 : 2 + count] for chain in stored.state["chains"]]


def _packed(model: Model, values: Mapping[str, Array]) -> list[Array]:
    """All priors in one array, since a file of thousands is slow to write, and then each discrete field."""
    reals = np.concatenate([np.empty(0), *(np.ravel(values[name]) for name in model.priors)])
    return [reals, *(values[field.name] for field in _discrete_fields(model))]


def _discrete_fields(model: Model) -> list[DiscreteField]:
    return [field for field in model.discrete_fields.values() if field.data is None]


def _priors(model: Model, reals: Array) -> dict[str, Array]:
    parts = np.split(reals, np.cumsum([prior.node.size for prior in model.priors.values()], dtype=int))
    return {name: part.reshape(prior.shape) for (name, prior), part in zip(model.priors.items(), parts)}


def _with_noise(model: Model, reals: Array, seed: int) -> dict[str, Array]:
    """These priors, and noise for the fields: it need not be stored, and shows more than an ordered state does."""
    rng, fields = np.random.RandomState(seed), _discrete_fields(model)
    noise = {f.name: f.values[rng.randint(len(f.support), size=f.shape, dtype=np.uint8)] for f in fields}
    return _priors(model, reals) | noise
