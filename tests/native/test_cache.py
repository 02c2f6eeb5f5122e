"""The compile cache runs the code that was imported, and trouble with it never stops a run."""

import ctypes
import importlib
import subprocess
import sys
import textwrap
from pathlib import Path

import numba
import pytest

from ppl.native import jit

SIGNATURE = numba.float64(numba.float64)
CALL = """
import ctypes, numba
from ppl.native.jit import c_function
def call(function):
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(c_function(function, numba.float64(numba.float64)))(1.0)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    numba.config.reload_config()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path / "cache"
    monkeypatch.undo()
    numba.config.reload_config()
    for name in ("edited_helper", "edited_kernel"):
        sys.modules.pop(name, None)


def call(function):
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(jit.c_function(function, SIGNATURE))(1.0)


def in_new_process(folder, script):
    return subprocess.check_output([sys.executable, "-B", "-c", CALL + script], cwd=folder, text=True).split()


def test_helpers_of_one_name_from_two_processes_stay_apart(tmp_path):
    (tmp_path / "factory.py").write_text(
        textwrap.dedent("""
        import math, numba
        def make(scale):
            @numba.njit
            def helper(x):  # Too long to be inlined.
                {}
                return scale + 0 * x
            return helper
        one, two = make(1.0), make(2.0)
        def first(x): return one(x) * one(x + 1) / one(x + 2)
        def second(x): return two(x) * two(x + 1) / two(x + 2)
        """).format("; ".join(f"x = math.sin(x + {k}) * math.cos(x)" for k in range(60)))
    )
    for name in ("first", "second"):
        in_new_process(tmp_path, f"import factory; call(factory.{name})")
    both = in_new_process(tmp_path, "import factory; print(call(factory.first), call(factory.second))")
    assert both == ["1.0", "2.0"]


def test_a_recursive_helper_works_in_a_later_process(tmp_path):
    (tmp_path / "recursive.py").write_text(
        "import numba\n@numba.njit\ndef factorial(k): return 1 if k < 2 else k * factorial(k - 1)\n"
        "def f(x): return x * factorial(4)"
    )
    for _ in range(2):
        assert in_new_process(tmp_path, "import recursive; print(call(recursive.f))") == ["24.0"]


HELPERS = {
    "constant in the code": "@numba.njit\ndef helper(x): return {} * x",
    "global": "SCALE = {}\n@numba.njit\ndef helper(x): return SCALE * x",
    "default": "@numba.njit\ndef helper(x, scale={}): return scale * x",
    "array": "TABLE = np.array([{}])\n@numba.njit\ndef helper(x): return TABLE[0] * x",
    "overload": "def helper(x): pass\n@numba.extending.overload(helper)\ndef _(x): return lambda x: {} * x",
}


@pytest.mark.parametrize("source", HELPERS.values(), ids=HELPERS)
def test_an_edit_counts_from_when_it_is_imported(tmp_path, source):
    def write(scale):
        (tmp_path / "edited_helper.py").write_text("import numba, numpy as np\n" + source.format(scale))

    write(2.0)
    (tmp_path / "edited_kernel.py").write_text(
        "import edited_helper\ndef f(x): return edited_helper.helper(x)"
    )
    importlib.invalidate_caches()
    kernel = importlib.import_module("edited_kernel")
    write(30.0)
    assert call(kernel.f) == 2
    importlib.reload(kernel.edited_helper)
    assert call(kernel.f) == 30
    write(2.0)
    importlib.reload(kernel.edited_helper)
    assert call(kernel.f) == 2


def test_a_helper_that_was_compiled_under_another_global_is_not_stored():
    scope = {"numba": numba, "SCALE": 2.0, "__name__": __name__}
    exec("@numba.njit\ndef helper(x): return SCALE * x\ndef f(x): return helper(x)", scope)
    assert scope["helper"](1.0) == 2
    scope["SCALE"] = 3.0
    assert call(scope["f"]) == 3


def tripled():
    return lambda x: 3 * x


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-99], lambda data: data[::-1]])
def test_a_damaged_file_is_replaced(cache, capsys, damage):
    call(tripled())
    (file,) = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    capsys.readouterr()
    assert call(tripled()) == 3 and "compiling" in capsys.readouterr().err
    assert call(tripled()) == 3 and "compiling" not in capsys.readouterr().err


def test_a_full_disk_leaves_nothing_behind(cache, monkeypatch):
    def refuse(path, data):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert call(tripled()) == 3 and not any(cache.iterdir())
