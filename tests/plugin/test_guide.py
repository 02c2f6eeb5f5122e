"""The guide's samplers are the example plugin's, and conform."""

import ast
import importlib
import inspect
import pkgutil
import re
import warnings
from pathlib import Path

import pytest

import ppl

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/plugins.md").read_text("utf-8")


@pytest.mark.parametrize("module", ["barker", "compiled"])
def test_the_guide_shows_the_code_of_the_example(module):
    source = (ROOT / f"examples/plugin/ppl_example/{module}.py").read_text("utf-8")
    assert source[source.index("@dataclass") :] + "```" in GUIDE


def test_the_interface_is_what_the_guide_documents():
    exported = {n for n, x in vars(ppl.plugin).items() if not n.startswith("_") and not inspect.ismodule(x)}
    reference = GUIDE[GUIDE.index("### `ppl.plugin`") : GUIDE.index("### Submodules")]
    assert {name for name in exported if not re.search(rf"[`( \[@]{name}\b", reference)} == set()
    submodules = {module.name for module in pkgutil.iter_modules(ppl.plugin.__path__)}
    assert submodules - {"wrapping"} == set(re.findall(r"`ppl\.plugin\.(\w+)`", GUIDE))


def test_built_in_samplers_import_only_what_is_exported_and_described():
    for file in Path(ppl.samplers.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ppl.plugin."):
                module = importlib.import_module(node.module)
                for name in (alias.name for alias in node.names):
                    assert name in module.__all__ and getattr(module, name).__doc__, f"{node.module}.{name}"


@pytest.mark.slow
def test_strict_mypy_sees_the_interface_and_a_misspelt_field(tmp_path, monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)
    source = """
import ppl
from ppl import plugin
from ppl.plugin.lowlevel import invoke

class State(plugin.Record):
    scale: float

def kernel(state: State, target: ppl.Target, rng: plugin.Stream) -> int:
    state.scael = plugin.normal(rng)
    return plugin.OK
"""
    report, _, _ = mypy.run(["--strict", "--follow-imports=silent", "-c", source])
    assert re.findall(r'error: (.*?"\w+".*?"\w+")', report) == ['"State" has no attribute "scael"']
    assert "Found 1 error" in report


@pytest.fixture(scope="module")
def guide():
    scope = {"__name__": "guide"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ppl.SamplingWarning)
        exec("\n".join(re.findall(r"^```python\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)), scope)
    return scope


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
@pytest.mark.parametrize(
    "sampler",
    [
        "Redraw()",
        "HeatBath()",
        "EllipticalSlice()",
        "Repeated('nuts')",
        "Repeated('gibbs')",
        "Repeated(ppl.samplers.RandomWalk(scale=0.5))",
        "ppl.samplers.Tempering(Repeated('slice'))",
    ],
)
def test_the_other_samplers_of_the_guide_conform(guide, sampler):
    outcomes = ppl.testing.check_sampler(eval(sampler, guide), draws=100)
    assert any(check.startswith("invariance") for check in outcomes)


@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
def test_elliptical_slice_on_the_effects_of_a_hierarchy(guide):
    @ppl.model
    def model():
        x = ppl.prior("x", ppl.Normal(ppl.prior("mu", ppl.Normal(0, 1)), 1), shape=2)
        ppl.likelihood("y", ppl.Normal(x, 1), [3.0, 3.0])

    found = ppl.expectation(ppl.sample(model(), {"x": guide["EllipticalSlice"]()}, chains=2, seed=1), "x")
    assert (
        abs(found.mean - 2.25) < 4.5 * found.mcse
    ).all()  # mu has mean 1.5, and x is halfway to its datum.
