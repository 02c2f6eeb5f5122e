"""A run on disk: a folder with a growing .npy file for each track, and one .npz file that says how far it is.

Rows are only ever appended, and the .npz file is replaced atomically after they are safe, so a process
that dies at any moment leaves its last commit whole. docs/checkpoint-format.md describes the format.
"""

import contextlib
import json
import os
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ppl.native.memory import Array
from ppl.runner.layout import Column, Track

FORMAT = 1
STATE, UNFINISHED, LOCK = "state.npz", "state.tmp", "lock"
COMMIT_SECONDS, LONGEST_WAIT = 1.0, 60.0
COMMIT_SHARE = 0.02
"""Commits are spaced so as to take this share of the time, within those two limits."""
LOADED_BYTES = 2**27
"""A larger track is mapped from its file, not read into memory."""

WINDOWS = os.name == "nt"
T = TypeVar("T")

_locked: set[Path] = set()  # A POSIX lock keeps other processes out, but not this one's other threads.
_locking = threading.Lock()


class Checkpoint:
    """`about` describes the run and `state` is its last commit. Both are empty for a new checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.about: dict[str, Any] = {}
        self.state: dict[str, Any] = {}
        self.tracks: dict[str, Track] = {}
        self.incoming: Mapping[str, Track] = {}
        """The tracks as this run records them. They differ from the stored ones if another release began those."""
        self._files: dict[str, dict[str, Any]] = {}  # Each one's offset, rows and checksum.
        self._unsynced: set[str] = set()
        self._due = 0.0
        if (folder / STATE).exists():
            self._load()

    def append(self, key: str, rows: Array) -> None:
        """Add bytes (chain, draw, width) to a track. They count from the next commit."""
        stem = key.removeprefix("warmup_")
        self._write(key, self.tracks[stem].converted(rows, self.incoming[stem]))

    def widen(self, draws: int) -> None:
        """Give the tracks, which hold this many draws, the `incoming` columns too: another release's statistics.

        A track that changes goes to a new file, so that the last commit stays whole.
        """
        chains = self.about["chains"]
        for stem, track in self.incoming.items():
            old = self.tracks.get(stem, Track(track.every, ()))
            self.tracks[stem] = new = old.joined(track)
            for key in {stem} | ({f"warmup_{stem}"} & self._files.keys()) if new != old else ():
                rows = self.read(key, chains, old.width)
                rows = rows if old.columns else np.empty((chains, draws // track.every, 0), np.uint8)
                name, offset = self._path(key).stem + "+", len(_header(new, 0, chains))
                self._files[key] = {"file": name, "offset": offset, "rows": 0, "crc32": 0}
                self._write(key, new.converted(rows, old))

    def _write(self, key: str, rows: Array) -> None:
        chains, count, width = rows.shape
        track = self.tracks[key.removeprefix("warmup_")]
        entry = self._files.get(key) or {"offset": len(_header(track, 0, chains)), "rows": 0, "crc32": 0}
        data = _swapped(rows).reshape(-1)
        # Never truncated: an earlier, interrupted call's result may be mapped from rows past the last commit.
        with self._writing(), open(self._path(key), "r+b" if self._path(key).exists() else "wb") as file:
            file.seek(entry["offset"] + entry["rows"] * chains * width)
            file.write(data.data)
            file.seek(0)
            file.write(_header(track, entry["rows"] + count, chains))
        self._files[key] = entry | {
            "rows": entry["rows"] + count,
            "crc32": zlib.crc32(data.data, entry["crc32"]),
        }
        self._unsynced.add(key)

    def read(self, key: str, chains: int, width: int) -> Array:
        """All of a track's rows, as bytes (chain, draw, width)."""
        entry = self._files.get(key, {"rows": 0})
        shape = (entry["rows"], chains, width)
        if not all(shape):
            return np.empty(shape, np.uint8).transpose(1, 0, 2)
        rows = np.asarray(np.memmap(self._path(key), np.uint8, "r", entry["offset"], shape))
        return rows.transpose(1, 0, 2) if rows.nbytes > LOADED_BYTES else _swapped(rows)

    def due(self) -> bool:
        return time.monotonic() >= self._due

    def commit(self, state: Mapping[str, Any]) -> None:
        """Make the rows so far count, together with this state."""
        arrays: dict[str, Any] = {}

        def set_aside(array: Array) -> dict[str, str]:
            arrays[name := f"array{len(arrays)}"] = array
            return {"$array": name}

        contents = {"about": self.about, "tracks": self.tracks, "files": self._files, "state": state}
        text = json.dumps({"format": FORMAT, **contents}, default=set_aside)
        with self._writing():
            while self._unsynced:
                _sync(self._path(self._unsynced.pop()))
            with open(self.folder / UNFINISHED, "wb") as file:
                np.savez(file, allow_pickle=False, manifest=np.frombuffer(text.encode(), np.uint8), **arrays)
            _sync(self.folder / UNFINISHED)
            _when_free(lambda: os.replace(self.folder / UNFINISHED, self.folder / STATE))
            if not WINDOWS:  # There a folder cannot be opened, and NTFS journals the renaming.
                _sync(self.folder)

    def schedule(self, seconds: float) -> None:
        """Set when the next commit is due, given how long the last one took."""
        self._due = time.monotonic() + min(max(COMMIT_SECONDS, seconds / COMMIT_SHARE), LONGEST_WAIT)

    def _path(self, key: str) -> Path:
        return self.folder / f"{self._files.get(key, {}).get('file', key)}.npy"

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):
                (self.folder / UNFINISHED).unlink()
            raise OSError(
                error.errno,
                f"The checkpoint {self.folder} could not be written: {error.strerror or error}. What it held "
                "before is intact. Make room on the disk, or move the folder, and make the same call again.",
            ) from error

    def _load(self) -> None:
        try:
            with (
                _when_free(lambda: open(self.folder / STATE, "rb")) as file,
                np.load(file, allow_pickle=False) as archive,
            ):
                if archive.zip.testzip():
                    raise zipfile.BadZipFile("its checksum is wrong")
                manifest = json.loads(
                    archive["manifest"].tobytes(),
                    object_hook=lambda found: archive[found["$array"]] if "$array" in found else found,
                )
            version = manifest["format"]
        except PermissionError:
            raise
        except Exception as error:  # zipfile, NumPy and json raise a dozen kinds between them.
            raise self._damaged(STATE, f"cannot be read ({error})") from error
        if version > FORMAT:
            raise ValueError(
                f"The checkpoint {self.folder} has format {version}, and this release of ppl reads up to "
                f"{FORMAT}. Upgrade ppl."
            )
        self.about, self.state, self._files = manifest["about"], manifest["state"], manifest["files"]
        self.tracks = {
            key: Track(every, tuple(Column._make([*c[:3], tuple(c[3]), tuple(c[4])]) for c in columns))
            for key, (every, columns) in manifest["tracks"].items()
        }
        for key, entry in self._files.items():
            width = self.tracks[key.removeprefix("warmup_")].width
            self._verify(self._path(key), entry, entry["rows"] * self.about["chains"] * width)

    def _verify(self, path: Path, entry: Mapping[str, int], size: int) -> None:
        if not path.exists() or path.stat().st_size < entry["offset"] + size:
            raise self._damaged(path.name, "is missing or cut short")
        checksum, piece = 0, 2**22
        with open(path, "rb") as file:
            file.seek(entry["offset"])
            for start in range(0, size, piece):
                checksum = zlib.crc32(file.read(min(piece, size - start)), checksum)
        if checksum != entry["crc32"]:
            raise self._damaged(path.name, "does not hold the draws that were written to it")

    def _damaged(self, name: str, problem: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.folder} is damaged: {name} {problem}. Nothing in it was changed. Restore "
            "it from a copy, or give another path to start afresh."
        )


def checked_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"A checkpoint is the path of a folder, not {path!r}.")
    folder = Path(path).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"A checkpoint is a folder, but {folder} is a file. Give another path.")
    return folder


@contextlib.contextmanager
def open_for_writing(path: Any) -> Iterator[Checkpoint]:
    """The checkpoint at a path, made if there is none, for this call alone."""
    folder = checked_folder(path)
    folder.mkdir(parents=True, exist_ok=True)
    found = {file.name for file in folder.iterdir() if not file.name.startswith(".")}
    if STATE not in found and (others := found - {UNFINISHED, LOCK}):
        raise ValueError(
            f"{folder} holds {min(others)} but no {STATE}, so it is not a checkpoint, or is a damaged one. "
            "Give a new or empty folder to start afresh."
        )
    with _exclusive(folder):
        yield Checkpoint(folder)


@contextlib.contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process dies. Unlike flock's, forked workers do not inherit it."""
    import fasteners

    busy = RuntimeError(
        f"Another run is writing to the checkpoint {folder}. Wait for it to end, or give another path. "
        "ppl.read_checkpoint reads its draws meanwhile."
    )
    with _locking:
        if folder in _locked:
            raise busy
        _locked.add(folder)
    try:
        lock = fasteners.InterProcessLock(folder / LOCK)
        if not lock.acquire(blocking=False):
            raise busy
        try:
            yield
        finally:
            lock.release()
    finally:
        _locked.discard(folder)


def _swapped(rows: Array) -> Array:
    """A copy of some bytes with the first two axes swapped. Whole rows move faster than their bytes do."""
    swapped = np.empty((rows.shape[1], rows.shape[0], rows.shape[2]), np.uint8)
    if rows.size:
        whole = np.dtype((np.void, rows.shape[2]))
        swapped.view(whole)[...] = rows.view(whole).transpose(1, 0, 2)
    return swapped


def _header(track: Track, rows: int, chains: int) -> bytes:
    """Of a .npy file, version 2, of records (draw, chain). Its length does not depend on `rows`."""
    fields = [(f"{column.group}/{column.name}", column.stored.str, column.shape) for column in track.columns]
    text = f"{{'descr': {fields!a}, 'fortran_order': False, 'shape': ({rows:20}, {chains})}}"
    text += " " * (-(len(text) + 13) % 64) + "\n"
    return np.lib.format.magic(2, 0) + len(text).to_bytes(4, "little") + text.encode()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_WRONLY if WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _when_free(act: Callable[[], T]) -> T:
    """Windows refuses to replace a file while a reader or a virus scanner has it open, and the reverse."""
    deadline = time.monotonic() + 10
    while WINDOWS and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return act()
        time.sleep(0.01)
    return act()
