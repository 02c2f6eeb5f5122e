"""Records, as Python and compiled code both see them."""

import threading

import numba
import numpy as np
import pytest

from ppl.native.jit import c_function, entry
from ppl.native.memory import Array
from ppl.native.record import Handle, Record
from ppl.native.team import Team, in_parallel


class Item(Record):
    weight: float = 1.0
    values: Array


class Basket(Record):
    items_held: list[Item]
    spare: Handle | None = None
    total: float = 0
    full: bool = False


@entry
def add_up(basket):
    for k in range(len(basket.items_held)):
        basket.total += basket.items_held[k].weight * basket.items_held[k].values[0]
    basket.full = basket.spare != 0


def test_compiled_code_and_python_share_the_fields():
    basket = Basket(items_held=[])
    add_up(basket)
    assert (basket.total, basket.full) == (0.0, False)
    basket.items_held = [Item(values=np.array([3.0])), Item(weight=2, values=np.array([0.25]))]
    basket.spare = basket.items_held[0]
    add_up(basket)
    assert (basket.total, basket["full"]) == (3.5, True)


def test_a_record_has_its_declared_fields_and_keeps_their_types():
    with pytest.raises(TypeError, match="values"):
        Item()
    with pytest.raises(TypeError, match="wieght"):
        Item(values=np.zeros(1), wieght=2)
    with pytest.raises(TypeError, match="must keep its type"):
        Item(values=np.zeros(1)).values = np.zeros((1, 1))


def double(item):
    item.values[0] *= 2
    return 0


@entry
def double_all(team, function, basket):
    for _ in range(20):
        in_parallel(team, function, basket.items_held, len(basket.items_held))


def test_a_team_does_each_job_once_and_ends_when_it_is_freed():
    before, team = set(threading.enumerate()), Team(3)
    workers = set(threading.enumerate()) - before
    basket = Basket(items_held=[Item(values=np.array([k + 1.0])) for k in range(3)])
    double_all(team, c_function(double, numba.int64(numba.typeof(basket.items_held[0]))), basket)
    assert [item.values[0] / 2**20 for item in basket.items_held] == [1, 2, 3]
    del team
    for worker in workers:
        worker.join(60)
    assert len(workers) == 2 and not any(worker.is_alive() for worker in workers)
