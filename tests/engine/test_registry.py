"""Finding samplers, with real distributions on the path."""

import importlib
import sys

import pytest

import ppl
from ppl.engine import registry
from ppl.engine.assignment import assign
from ppl.plugin import find_sampler

GOOD = "import ppl\nclass Mine(ppl.Sampler): pass\nready = Mine()"


@ppl.model
def normal():
    ppl.prior("x", ppl.Normal(0, 1))


@pytest.fixture
def install(tmp_path, monkeypatch):
    modules = []

    def install(distribution, points, source=GOOD, folder="site"):
        module, site = distribution.replace("-", "_"), tmp_path / folder
        (info := site / f"{module}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[ppl.samplers]\n{points}\n")
        (site / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        modules.append(module)

    monkeypatch.setattr(registry, "_registered", {})
    yield install
    for module in modules:
        sys.modules.pop(module, None)
    for cache in (registry._installed, registry._ours, registry._loaded):
        cache.cache_clear()
    importlib.invalidate_caches()


def test_listing_imports_none_and_choosing_imports_one(install):
    install("first-plugin", "first = first_plugin:Mine")
    install("second-plugin", "second = second_plugin:ready")
    assert {"first", "second", "nuts"} <= set(ppl.list_samplers())
    assert not {"first_plugin", "second_plugin"} & set(sys.modules)
    assert find_sampler("second") is sys.modules["second_plugin"].ready
    assert "first_plugin" not in sys.modules


def test_a_plugin_installed_after_the_first_look_is_found(install):
    ppl.list_samplers()
    install("late-plugin", "late = late_plugin:Mine")
    assert type(find_sampler("late")).__name__ == "Mine"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import a_missing_dependency", "a_missing_dependency"),
        ("def (", "SyntaxError"),
        ("", "no attribute 'Mine'"),
        ("Mine = dict", "not a ppl.Sampler"),
        ("def Mine(required): pass", "required"),
        ("raise SystemExit('no licence')", "no licence"),
    ],
)
def test_a_broken_plugin_fails_only_when_chosen(install, source, reason):
    install("broken-plugin", "broken = broken_plugin:Mine", source)
    assert "broken" in ppl.list_samplers()
    assert isinstance(find_sampler("slice"), ppl.samplers.Slice)
    with pytest.raises(ImportError, match=f"'broken' of the distribution broken-plugin.*{reason}"):
        ppl.sample(normal(), "broken")


def test_unreadable_metadata_hides_no_other_sampler(install):
    install("garbled-plugin", "no equals sign")
    install("sound-plugin", "sound = sound_plugin:Mine")
    assert {"sound", "nuts"} <= set(ppl.list_samplers())


def test_a_name_claimed_twice_names_both(install):
    install("one-plugin", "twice = one_plugin:Mine")
    install("other-plugin", "twice = other_plugin:Mine")
    with pytest.raises(ValueError, match="'twice' is claimed by one-plugin and other-plugin"):
        ppl.sample(normal(), "twice")


def test_one_distribution_twice_on_the_path_is_one_claim(install):
    install("same-plugin", "same = same_plugin:Mine")
    install("same-plugin", "same = same_plugin:Mine", folder="user")
    assert type(find_sampler("same")).__name__ == "Mine"


@pytest.mark.parametrize("claim", ["greedy_plugin:Mine", "ppl.samplers:Slice"])
def test_a_plugin_never_changes_a_default(install, claim):
    install("greedy-plugin", f"nuts = {claim}")
    registry._ours.cache_clear()
    ppl.list_samplers()
    assert [type(block.sampler) for block in assign(normal(), None)] == [ppl.samplers.NUTS]
    assert "greedy_plugin" not in sys.modules
    with pytest.raises(ValueError, match="greedy-plugin and ppl-mcmc"):
        find_sampler("nuts")


def test_an_unknown_name_suggests_the_nearest(install):
    install("barker-plugin", "barker = barker_plugin:Mine")
    for wrong, right in {"barkr": "barker", "NUTS": "nuts", "random_walk": "random-walk"}.items():
        with pytest.raises(ValueError, match=f"no sampler '{wrong}'. Did you mean '{right}'"):
            ppl.sample(normal(), wrong)


def test_registering_replaces_its_own_name_but_takes_no_other(install):
    first, second = ppl.samplers.Slice(), ppl.samplers.RandomWalk
    ppl.register("mine", first)
    assert find_sampler("mine") is first
    ppl.register("mine", second)
    assert isinstance(find_sampler("mine"), second)
    with pytest.raises(ValueError, match="ppl-mcmc"):
        ppl.register("nuts", first)
    install("rival-plugin", "mine = rival_plugin:Mine")
    assert "mine" in ppl.list_samplers()
    with pytest.raises(ValueError, match=r"rival-plugin and ppl\.register"):
        find_sampler("mine")
