"""Helpers have no machine code of their own, and still do all that Numba's functions do."""

import pickle

import numba
import numpy as np
import pytest

from ppl.native.jit import inline, jit


@inline
def scaled(x, factor=2.0):
    if x < 0:
        raise ValueError("negative")
    return factor * x


@jit
def announced(x):
    print("value", np.full(2, x))
    return scaled(x)


@jit
def is_even(k):
    if k == 0:
        return True
    return is_odd(k - 1)


@jit
def is_odd(k):
    if k == 0:
        return False
    return is_even(k - 1)


@jit
def factorial(k):
    return 1 if k < 2 else k * factorial(k - 1)


def test_python_can_call_a_helper_and_pickle_it():
    assert scaled(1.5) == 3 and scaled(1.5, factor=4.0) == 6
    assert pickle.loads(pickle.dumps(scaled))(2.0) == 4


def test_a_helper_can_print_and_raise(capsys):
    caller = numba.njit(lambda x: announced(x))
    assert caller(1.5) == 3 and capsys.readouterr().out == "value [1.5 1.5]\n"
    with pytest.raises(ValueError, match="negative"):
        caller(-1.0)


def test_helpers_can_call_each_other_in_a_cycle():
    caller = numba.njit(lambda k: is_even(k))
    assert [caller(k) for k in range(4)] == [True, False, True, False]
    assert numba.njit(lambda: factorial(4))() == 24  # The version for a literal calls the general one.
