"""A run: warm-up in stages and then draws, both made of rounds, after any of which it can be saved.

Tuning and judging happen at fixed iterations. The clock decides only where else a round ends, which
changes no draw.
"""

import contextlib
import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

import numpy as np

from ppl.diagnostics.burn_in import agree, separated
from ppl.engine.chain import warm_up
from ppl.engine.sweep import may_extend
from ppl.native.memory import Array
from ppl.native.pool import available_cores
from ppl.runner.executors.remote import Remote
from ppl.runner.executors.threads import Threads, holds_gil
from ppl.runner.job import Job
from ppl.runner.layout import Layout
from ppl.runner.progress import Progress
from ppl.runner.recording import WATCH, Recorder, Round, Tape
from ppl.runner.resources import CHAINS, chain_bytes, require_memory
from ppl.runner.storage import resuming
from ppl.runner.storage.checkpoint import Checkpoint
from ppl.runner.storage.memory import MemoryStore

REWARMED = "rewarmed_at"
"""The attribute that lists the draws after which a resumed run had to warm up again."""
STAGES = 5
"""Of a warm-up that the run chooses. Each is twice as long as the last, so the cap is 31 times the first."""
WATCHED_DRAWS = 2048
"""The most draws of a chain that are held to compare the chains. Beyond that, every other one is dropped."""
ROUND_SECONDS, ROUND_BYTES = 1.0, 2**26
"""The size of a round that ends in a checkpoint or in a message from a worker. Cores wait for each other at
its end, so rounds lengthen to a tenth of the time so far, and at most to ten times this."""


@dataclass
class Position:
    """How far all chains are, in iterations. Checkpoints rely on the order of the fields: add new ones last."""

    warmed: int = 0
    warm: bool = False
    agreed: bool = False
    drawn: int = 0
    goal: int = 0
    """The number of draws that a stopping rule last asked for."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        """The stored position. A field that has been renamed since is known by its place."""
        stored, names = checkpoint.state["position"], [field.name for field in fields(cls)]
        renamed = zip((n for n in names if n not in stored), (x for k, x in stored.items() if k not in names))
        return cls(**{name: stored[name] for name in names if name in stored}, **dict(renamed))


class Run:
    """Chains at their start, or where the checkpoint left them. `draws` is how many are expected of each."""

    watch: Array
    """Evenly spaced draws (chain, draw, element) of what is watched, in this stage or since the warm-up."""

    def __init__(
        self,
        layout: Layout,
        draws: int,
        cores: int | None,
        executor: futures.Executor | None,
        checkpoint: Checkpoint | None,
        progress: bool,
    ) -> None:
        self.layout, self.job, self.checkpoint = layout, layout.job, checkpoint
        self.store = checkpoint or MemoryStore(layout.tracks)
        self.at, self._draws = Position(), draws
        self._in_rounds = checkpoint is not None or executor is not None
        self._round_length, self._seconds = 1.0, 0.0
        self._stage_end = self.job.warmup or 0
        self.on_progress: Callable[[], None] = lambda: None
        """Called several times a second. Raising an exception in it stops the chains."""
        self.require_memory(draws)

        chains, usable = self.job.chains, cores or available_cores()
        self._threads = max(1, usable // chains) if executor is None else 1
        learnt = resuming.stored_learnt(checkpoint, self.job) or self.job.learn()
        self.job = layout.job = replace(self.job, learnt=learnt) if learnt else self.job
        self._start_chains(self.job, restored=bool(checkpoint and checkpoint.state))
        self.averaged = [0] * chains
        """How many draws are in each chain's sums. They differ after Ctrl-C."""
        self.restored = True
        """False while the samplers' states are not those of the stored run. A new warm-up then precedes any draw."""
        self.notes: list[str] = []
        if checkpoint:
            self._form = resuming.state_form(self.recorders[0])
            if checkpoint.state:
                self._resume(checkpoint)
            else:
                self.save()

        python = holds_gil(self.chains[0])
        workers = 1 if python and cores is None else min(usable, chains)
        self._executor = Threads(workers, not python) if executor is None else Remote(executor, cores or 1)
        self._progress = Progress(progress, chains * (self.at.warmed + self.at.drawn))

    def _start_chains(self, job: Job, restored: bool = False) -> None:
        self.chains = [job.chain(self.layout.density, k, self._threads, restored) for k in range(job.chains)]
        self.recorders = [Recorder(self.layout, chain) for chain in self.chains]
        self.sweeps = [chain.sweep for chain in self.chains]
        self._clear_watch()

    def close(self) -> None:
        self._executor.close()
        self._progress.close()

    def require_memory(self, draws: int) -> None:
        """Refuse to go on to this many draws if they will not fit, with the chains and all else that is stored."""
        job, sizes = self.job, Counter[str]()
        # Rounds are joined at the end, for which they are held twice.
        copies = 2 if self._in_rounds or self.at.drawn else 1
        if self.checkpoint is None:
            sizes.update({subject: copies * size for subject, size in self.layout.sizes(draws).items()})
            if job.save_warmup:
                saved = self.layout.sizes(self._stage_end // job.thin)
                sizes["the warm-up draws (save_warmup)"] = 2 * sum(saved.values())
        for name, shape, _, values in self.layout.averages:  # The sums, and then the means.
            cells = math.prod(shape) * (3 if values is None else 2 * len(values))
            sizes[f"the average of {name!r}"] = 8 * job.chains * cells
        sizes[CHAINS] = job.chains * chain_bytes(job, self._in_rounds)
        require_memory(sizes)

    def warm_up(self) -> None:
        """Tune for `job.warmup` iterations, or in growing stages until the chains agree."""
        if self.at.warm:
            self._stage_end = self.at.warmed
            return
        if not self.restored:
            self._restart()
        first = self.job.first_stage(self.sweeps[0].warmup()) if self.job.warmup is None else self.job.warmup
        judging = (
            self.job.warmup is None and first > 0 and bool(self.layout.judged) and not self.job.approximate
        )
        for stage in range(STAGES if judging else 1):
            length = first << stage
            self._stage_end = 2 * length - first
            if self.at.warmed <= self._stage_end:
                self._stage(self._stage_end - length, length, judging)
                self.at.agreed = not judging or agree(self.watch)
                if self.at.agreed or not self._worth_extending(stage):
                    break
        self.at.warm = True
        self._clear_watch()
        for chain in self.chains:
            chain.control.failures = 0

    def _worth_extending(self, stage: int) -> bool:
        """Chains that have settled apart get one further stage, in which their jumps may begin to work.

        Fields get all stages, since a metastable phase looks settled until it decays.
        """
        if stage and not self.job.model.latent_fields and separated(self.watch):
            return False
        return may_extend(self.sweeps, self.at.warmed)

    def _stage(self, start: int, length: int, judging: bool) -> None:
        if self.job.save_warmup:
            self.require_memory(self._draws)
        if self.at.warmed == start:
            self._clear_watch()

        def window(_: int, end: int) -> None:
            while self.at.warmed < start + end:
                if self.at.warmed > start:  # Else a resumed run would begin the stage a second time.
                    self._save_if_due()
                self._round(True, start + end, start + length // 2, int(judging))

        warm_up(self.chains, length, window, self.at.warmed - start)

    def draw(self, draws: int) -> None:
        """Go on until each chain has this many draws."""
        self._draws, job = draws, self.job
        if not self.restored and self.at.drawn < draws * job.thin:
            self.at.warm = False
            self.warm_up()
        while self.at.drawn < draws * job.thin:
            self._save_if_due()
            self._round(False, draws * job.thin, 0, job.thin * job.base * bool(self.layout.unkept))

    def _round(self, tune: bool, goal: int, watch_from: int, watch_unit: int) -> None:
        """Advance all chains towards an iteration, and store what they record: on Ctrl-C too."""
        start = self.at.warmed if tune else self.at.drawn
        end = min(goal, start + self._longest_round(tune)) if self._in_rounds else goal
        before, every = (_watch_every(at - watch_from, watch_unit) for at in (start, end))
        tape = Tape(self.recorders, Round(tune, start, end, watch_from, every))
        try:
            seconds = self._executor.run(tape, lambda: self._show(tape))
        except KeyboardInterrupt:
            self._store(tape)
            raise
        if min(tape.counts()) < end - start:
            raise RuntimeError("Compiled code stopped a chain with a fatal error, and gave no reason.")
        self._store(tape)
        if WATCH in tape.raw:
            older = self.watch[:, every // before - 1 :: every // before]
            self.watch = np.concatenate([older, tape.raw[WATCH].view(np.float64)], axis=1)
        self._seconds += seconds
        allowed = min(max(self._seconds / 10, ROUND_SECONDS), 10 * ROUND_SECONDS)
        affordable = allowed * (end - start) / max(seconds, 1e-9)
        self._round_length = min(affordable, max(self._round_length, 8.0 * (end - start)))

    def _longest_round(self, tune: bool) -> int:
        job, tracks = self.job, self.layout.tracks.values()
        per_iteration = job.chains * sum(track.width / track.every for track in tracks) / job.thin
        stores = per_iteration and (job.save_warmup or not tune)
        return max(1, int(min(self._round_length, ROUND_BYTES / per_iteration if stores else math.inf)))

    def _store(self, tape: Tape) -> None:
        span, counts = tape.span, tape.counts()
        end = span.start + min(counts)
        with _interrupts_held() if self.job.save_warmup or not span.tune else contextlib.nullcontext():
            for key, rows in tape.finish(end).items():
                self.store.append("warmup_" * span.tune + key, rows)
            self._show(tape)
            if span.tune:
                self.at.warmed = end
            else:
                self.at.drawn = end
                self.averaged = [(span.start + count) // self.job.thin for count in counts]

    def _show(self, tape: Tape) -> None:
        chains, span = self.job.chains, tape.span
        done = chains * (span.start + (0 if span.tune else self.at.warmed)) + sum(tape.counts())
        total = chains * (self._stage_end + self._draws * self.job.thin)
        self._progress.show("Warm-up" if span.tune else "Sampling", done, total)
        self.on_progress()

    def _clear_watch(self) -> None:
        self.watch = np.empty((self.job.chains, 0, sum(map(len, self.layout.watched.values()))))

    def _save_if_due(self) -> None:
        if self.checkpoint and self.checkpoint.due():
            self.save()

    def save(self, **extras: Any) -> None:
        """Commit the checkpoint, if there is one. Every chain must be at the end of a round.

        The `extras` join its state until the next commit.
        """
        if self.checkpoint and self.restored:
            started = time.monotonic()
            chains = resuming.chain_state(self.checkpoint, self.recorders, self._form)
            self.checkpoint.commit({"position": asdict(self.at), "watch": self.watch, **chains, **extras})
            self.checkpoint.schedule(time.monotonic() - started)

    def _resume(self, checkpoint: Checkpoint) -> None:
        self.at = Position.of(checkpoint)
        self.averaged = [self.at.drawn // self.job.thin] * self.job.chains
        self.restored = resuming.restore_chains(checkpoint, self.recorders, self._form)
        if self.restored:
            self.watch = checkpoint.state["watch"]
        self._restore_sums(checkpoint)

    def _restore_sums(self, checkpoint: Checkpoint) -> None:
        for recorder, stored in zip(self.recorders, resuming.stored_sums(checkpoint)):
            for sums, values in zip(recorder.sums, stored, strict=True):
                sums[...] = values

    def _restart(self) -> None:
        """Make new chains at the stored values. Their random streams are new too, so that no number is used twice."""
        checkpoint, job, draws = self.checkpoint, self.job, self.at.drawn // self.job.thin
        assert checkpoint
        attrs = checkpoint.about["attrs"]
        attrs[REWARMED] = [*attrs.get(REWARMED, ()), draws]
        job = replace(job, seed=int(np.random.default_rng([job.seed, len(attrs[REWARMED])]).integers(2**63)))
        origin = "the stored values"
        try:
            self._start_chains(replace(job, inits=resuming.stored_values(checkpoint, job.model)))
        except ValueError:
            origin = "new starts, since a stored value was rounded onto the edge of its support,"
            self._start_chains(job)
        self._restore_sums(checkpoint)
        checkpoint.widen(draws)
        self.at.warmed, self.restored = 0, True
        self.notes.append(
            "The checkpoint was written by another version of ppl or of a sampler, whose state cannot be restored. "
            f"Its {draws:,} draws a chain are kept, and the chains went on from {origin} after a new warm-up. What "
            "the samplers report, such as an evidence, rests on the new draws alone."
        )


def _watch_every(iterations: int, unit: int) -> int:
    """The unit, doubled until few enough of these iterations are watched. Zero for a unit of zero."""
    return unit and unit << (max(0, iterations - 1) // (unit * WATCHED_DRAWS)).bit_length()


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Put Ctrl-C off to the end of a short block, which would otherwise lose the round that it stores."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    heard: list[Any] = []
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: heard.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if heard:
        handler(*heard[0])
