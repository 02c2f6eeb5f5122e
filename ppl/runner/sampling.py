"""`sample`: from a model to InferenceData."""

import json
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl.diagnostics import SamplingWarning, check_health
from ppl.modeling.joint import Model
from ppl.plugin.assignment import assign, space_for
from ppl.plugin.density import density_of
from ppl.plugin.sampler import SamplerSpec
from ppl.plugin.space import kind_of
from ppl.plugin.sweep import adapt, reports
from ppl.runner import results
from ppl.runner.chain import Chain
from ppl.runner.recording import Recording, Selection, per_block, require_memory, select
from ppl.runner.rounds import Rounds


def sample(
    model: Model,
    sampler: SamplerSpec = None,
    *,
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    seed: int | None = None,
    init: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    thin: int = 1,
    keep: Any = None,
    average: Any = None,
    save_warmup: bool = False,
    progress: bool = True,
) -> Any:
    """Draw from a model's posterior, and return ArviZ InferenceData with `draws` draws a chain."""
    started = time.perf_counter()
    model.require_data("sample")
    assigned = assign(model, sampler)
    selection = select(model, keep, average)
    require_memory(model, selection, chains, draws, sum(len(s.stats) for _, s in assigned))
    inits = [init or {}] * chains if init is None or isinstance(init, Mapping) else init
    density = density_of(space_for(model, assigned))
    root = np.random.SeedSequence(seed)
    cores = cores or os.cpu_count() or 1
    running = [
        Chain(density, assigned, own, model.given(given, "init"), max(1, cores // chains))
        for own, given in zip(root.spawn(chains), inits)
    ]
    sweeps = [chain.sweep for chain in running]
    length = sweeps[0].warmup() if warmup is None else warmup
    early = (
        Recording(running, assigned, Selection(selection.keep), length // thin, thin) if save_warmup else None
    )
    kept = Recording(running, assigned, selection, draws, thin)
    with Rounds(running, min(cores, chains), length + draws * thin, progress) as rounds:
        done = 0
        for end in sweeps[0].windows(length):
            if end > done:
                rounds.run(end - done, True, early.plans if early else None)
            adapt(sweeps, done := end, length)
        rounds.run(draws * thin, False, kept.plans)

    attrs = {
        "inference_library": "ppl",
        "inference_library_version": results.version("ppl-mcmc"),
        "samplers": json.dumps([{"variables": names, "sampler": repr(s)} for names, s in assigned]),
        "seed": str(root.entropy),
        "warmup": length,
        "thin": thin,
        "sampling_time": time.perf_counter() - started,
    }
    found = reports(sweeps)
    for names, report in zip(per_block(assigned, found), found):
        attrs.update({names[key]: value for key, value in report.items()})
    groups = {}
    for prefix, recording in (("", kept), ("warmup_", early)):
        if recording:
            values, stats = recording.values(recording.draws), recording.stats(recording.draws)
            for every in sorted({selection.base, *selection.keep.values()}):
                leading = {"chain": np.arange(chains), "draw": np.arange(every - 1, recording.draws, every)}
                own = {name: values[name] for name, k in selection.keep.items() if k == every}
                suffix = f"_every_{every}" * (every != selection.base)
                groups[f"{prefix}posterior{suffix}"] = results.dataset(model, own, leading, attrs)
                if not suffix:
                    groups[f"{prefix}sample_stats"] = results.dataset(model, stats, leading, dims={})
                if not suffix and not prefix:
                    moving = [
                        n for n in own if n in model.latents and kind_of(model.variables[n]) == "continuous"
                    ]
                    judged = {name: x for name, x in own.items() if model.variables[name].kind != "field"}
                    for message in check_health(judged, stats, continuous=moving):
                        warnings.warn(message, SamplingWarning, stacklevel=2)
    means = kept.means([draws] * chains)
    axes = {n: (*model.variables[n].dims, *[f"{n}_value"] * bool(model.variables[n].values)) for n in means}
    groups["posterior_mean"] = results.dataset(
        model, means, {"chain": np.arange(chains)}, dims=axes
    ).assign_coords(
        {f"{n}_value": np.array(v.values, v.dtype) for n in means if (v := model.variables[n]).values}
    )
    groups["observed_data"] = results.observed_data(model)
    return results.inference_data(groups, attrs)
