"""Other libraries' keywords get our spelling."""

import pytest

import ppl


@pytest.mark.parametrize(
    ("keyword", "value", "advice"),
    [
        ("target_accept", 0.9, r"sampler=ppl.samplers.NUTS\(target_accept=0.9\)"),
        ("tune", 500, "warmup=500"),
        ("random_seed", 1, "seed=1"),
        ("initvals", {}, "init={name: value}"),
        ("chians", 2, "Did you mean chains="),
    ],
)
def test_our_spelling_is_shown(keyword, value, advice):
    with pytest.raises(TypeError, match=f"{keyword}.*{advice}"):
        ppl.sample(ppl.model(lambda: ppl.prior("x", ppl.Normal()))(), **{keyword: value})
