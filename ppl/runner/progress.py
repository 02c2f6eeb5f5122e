"""Showing how far a run is: a bar in a terminal or a notebook, and an occasional line in a log."""

import sys
import time
from typing import Any

QUIET_SECONDS = 0.5
"""A shorter run shows nothing."""
FIRST_LINE_SECONDS, LONGEST_SILENCE = 5.0, 600.0
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit} [{elapsed}<{remaining}]"


class Progress:
    """Counts the iterations of all chains, or another `unit`. The total grows when a warm-up or a run is lengthened."""

    def __init__(self, enabled: bool, done: int, unit: str = "iterations") -> None:
        self._started = time.monotonic()
        self._style = {"initial": done, "unit": unit, "unit_scale": unit == "iterations"}
        # A notebook's streams are no terminal, but honour a carriage return; its stderr is painted red.
        notebook = type(sys.stdout).__module__.startswith(("ipykernel", "google.colab"))
        self._stream = sys.stdout if notebook else sys.stderr
        self._enabled = enabled and self._stream is not None
        self._live = self._enabled and (notebook or self._stream.isatty())
        self._due = QUIET_SECONDS if self._live else FIRST_LINE_SECONDS
        self._bar: Any = None
        self._latest = ("", 0, 0)

    def show(self, phase: str, done: int, total: int) -> None:
        self._latest = (phase, done, total)
        if self._enabled and (elapsed := time.monotonic() - self._started) >= self._due:
            self._due = elapsed + (0.1 if self._live else min(elapsed, LONGEST_SILENCE))
            self._write()

    def close(self) -> None:
        if self._bar is not None or (not self._live and self._due > FIRST_LINE_SECONDS):
            self._write()
        if self._bar is not None:
            self._bar.close()

    def _write(self) -> None:
        from tqdm import tqdm  # Not tqdm.auto, which warns in a notebook that has no ipywidgets.

        phase, done, total = self._latest
        elapsed = time.monotonic() - self._started
        if not self._live:
            plain = _FORMAT.replace("|{bar}|", ",")
            line = tqdm.format_meter(done, total, elapsed, prefix=phase, bar_format=plain, **self._style)
            print(line, file=self._stream, flush=True)
            return
        if self._bar is None:
            self._bar = tqdm(
                desc=phase,
                total=total,
                file=self._stream,
                bar_format=_FORMAT,
                dynamic_ncols=True,
                **self._style,
            )
            self._bar.start_t -= elapsed
        self._bar.desc, self._bar.total, self._bar.n = phase, total, done
        self._bar.refresh()
