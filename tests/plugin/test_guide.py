"""The guide's samplers are the example plugin's, and conform."""

import re
import runpy
from pathlib import Path

import pytest

import ppl

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/plugins.md").read_text()


@pytest.mark.parametrize("module", ["barker", "compiled"])
def test_the_guide_shows_the_code_of_the_example(module):
    source = (ROOT / f"examples/plugin/ppl_example/{module}.py").read_text()
    assert source[source.index("@dataclass") :] + "```" in GUIDE


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
def test_the_other_samplers_of_the_guide_conform(tmp_path):
    page = tmp_path / "page.py"
    page.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)))
    guide = runpy.run_path(str(page))
    repeated = guide["Repeated"]
    for sampler in (guide["Redraw"](), repeated("nuts"), repeated(ppl.samplers.RandomWalk(scale=0.5))):
        assert set(ppl.testing.check_sampler(sampler).values()) == {"passed"}
    assert "passed" in ppl.testing.check_sampler(ppl.samplers.Tempering(repeated("slice"))).values()
