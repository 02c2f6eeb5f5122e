"""`log_density_terms` and `graph`."""

import re
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

import ppl


@ppl.model
def rates():
    slope, count = ppl.prior("slope", ppl.Normal()), ppl.prior("count", ppl.Poisson(2))
    level = ppl.prior("level", ppl.HalfNormal(), dims={"site": ["a", "b"]})
    rate = ppl.derived("rate", level[[0, 1, 1]] + slope * np.arange(3))
    ppl.likelihood("y", ppl.Poisson(rate), [1, 0, 2])
    ppl.factor("penalty", np.log(3.5 - count))


POINT = {"slope": 0.5, "count": 1, "level": [1, 2]}


def test_terms_add_up():
    terms = rates().log_density_terms(POINT)
    assert list(terms) == ["slope", "count", "level", "y", "penalty"] and not terms.faults
    assert terms["y"] == pytest.approx(stats.poisson([1, 2.5, 3]).logpmf([1, 0, 2]).sum())
    assert sum(terms.values()) == pytest.approx(rates().log_density(POINT))


@pytest.mark.parametrize(
    ("change", "name", "fault"),
    [
        ({"slope": -1.5}, "y", "Poisson's mu must be at least 0, but is -1 at row 2"),
        ({"level": [1, -0.25]}, "level", "its value must be at least 0, but is -0.25 at row 1"),
        ({"count": 1.5}, "count", "its value must be a whole number, at least 0, but is 1.5"),
        ({"count": 4}, "penalty", "its log-density is nan"),
    ],
)
def test_faults_are_named(change, name, fault):
    terms = rates().log_density_terms(POINT | change)
    assert terms.faults == {name: fault} and terms[name] == -np.inf and fault in repr(terms)


def test_the_graph_has_each_dependence_and_plate():
    source = rates().graph().source
    names = dict(re.findall(r'(v\d+) \[label="(\w+)', source))
    edges = {(names[a], names[b]) for a, b in re.findall(r"(v\d+) -> (v\d+)", source)}
    assert edges == {("slope", "rate"), ("level", "rate"), ("rate", "y"), ("count", "penalty")}
    assert 'label="site (2)"' in source and source.count("subgraph cluster") == 2


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not installed")
def test_names_stay_text():
    names = ["<b>", 'a"]; x -> y', "a:b", r"\N\l", "&amp;", "end\\", r"q\"", "node", "σ {|}"]  # noqa: RUF001
    model = ppl.model(lambda: [ppl.prior(n, ppl.Normal(), dims={f"<{n}>": 2}) for n in names])()
    picture = ElementTree.fromstring(model.graph().pipe("svg"))
    shown = {element.text for element in picture.iter("{http://www.w3.org/2000/svg}text")}
    assert shown == {*names, *(f"<{name}> (2)" for name in names), "~ Normal"}


def test_the_graph_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ImportError, match=r"ppl-mcmc\[graph\]"):
        rates().graph()
