"""nutpie's NUTS: a library that runs its own loop, and calls the model through its C pointer."""

from dataclasses import dataclass

import numpy as np
from nutpie import _lib

import ppl
from ppl import plugin


@dataclass(frozen=True)
class Nutpie(ppl.Sampler):
    """Each step hands out a draw from a batch. When that is used up, nutpie runs again from its end.

    nutpie cannot take up a run, so every batch has a warm-up of its own, of `tune` iterations.
    """

    batch: int = 1000
    tune: int = 400

    needs = {"gradient"}
    stats = {"diverging": bool, "n_steps": int}
    carries = {"draws"}

    def init(self, target, position, rng):
        return {"position": position, "draws": np.zeros((0, target.dim)), "used": 0}

    def step(self, target, state, rng, tune):
        if target.changed and state["used"]:
            raise ValueError(
                "Nutpie must move all the variables, and cannot be wrapped in another sampler: the draws "
                "that it makes ahead would not follow a change of the density."
            )
        if state["used"] == len(state["draws"]):
            batch = self._run(target, state["position"], int(rng.integers(2**63)))
            if batch is None:
                return state, {"diverging": False, "n_steps": 0}
            state.update(batch, used=0)
        k = state["used"]
        state.update(position=state["draws"][k], used=k + 1)
        return state, {name: state[name][k] for name in self.stats}

    def warmup(self, target):
        return 0

    def _run(self, target, start, seed):
        """One batch, or None if the run was stopped."""
        pointer = target.pointer()
        model = _lib.PyMcModel(
            _lib.LogpFunc(pointer.function, pointer.context, pointer),
            _lib.ExpandFunc(target.dim, 0, _NOTHING_TO_EXPAND.address, 0, _NOTHING_TO_EXPAND),
            [],
            target.dim,
            {},
            {},
            lambda seed: np.array(start),
            None,
        )
        settings = _lib.PyNutsSettings.Diag(seed)
        # One chain, because a pointer serves one thread at a time.
        settings.update({"num_chains": 1, "num_tune": self.tune, "num_draws": self.batch})
        settings.store_unconstrained = True
        quiet, store = _lib.ProgressType.none(), _lib.PyStorage.arrow()
        run = _lib.PySampler.from_pymc(settings, 1, model, quiet, None, 100, store)
        while True:
            try:
                run.wait(0.1)
                break
            except TimeoutError:
                if target.stopped:
                    run.abort()
                    return None
        _, (table,) = run.take_results().get_arrow_trace()
        table = table.slice(self.tune)
        draws = np.array(table["unconstrained_draw"].to_pylist())
        return {"draws": draws, **{name: np.array(table[name].to_pylist()) for name in self.stats}}


_NOTHING_TO_EXPAND = plugin.Callback(lambda *_: 0, 5)
"""nutpie calls this to put a draw on the user's scale, which here is the runner's job."""
