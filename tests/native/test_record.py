"""Records, as Python and compiled code both see them."""

import copy
import threading

import numpy as np
import pytest

from ppl.native.jit import entry
from ppl.native.memory import Array
from ppl.native.record import Handle, Record, compile_for
from ppl.native.team import Team, in_parallel


class Item(Record):
    weight: float = 1.0
    numbers: Array


class Basket(Record):
    contents: list[Item]
    spare: Handle | None = None
    total: float = 0
    full: bool = False


@entry
def add_up(basket):
    for k in range(len(basket.contents)):
        basket.total += basket.contents[k].weight * basket.contents[k].numbers[0]
    basket.full = basket.spare != 0


def test_compiled_code_and_python_share_the_fields():
    basket = Basket(contents=[])
    add_up(basket)
    assert (basket.total, basket.full) == (0.0, False)
    basket.contents = [Item(numbers=np.array([3.0])), Item(weight=2, numbers=np.array([0.25]))]
    basket.spare = basket.contents[0]
    add_up(basket)
    assert (basket.total, basket["full"]) == (3.5, True)


def test_a_record_has_its_declared_fields_and_keeps_their_types():
    with pytest.raises(TypeError, match="numbers"):
        Item()
    with pytest.raises(TypeError, match="wieght"):
        Item(numbers=np.zeros(1), wieght=2)
    with pytest.raises(TypeError, match="records use themselves"):
        type("Shadowing", (Record,), {"__annotations__": {"values": Array}})
    with pytest.raises(TypeError, match="must keep its type"):
        Item(numbers=np.zeros(1)).numbers = np.zeros((1, 1))
    with pytest.raises(TypeError, match="holds addresses"):
        copy.deepcopy(Item(numbers=np.zeros(1)))


def double(item):
    item.numbers[0] *= 2
    return 0


@entry
def double_all(team, function, basket):
    for _ in range(20):
        in_parallel(team, function, basket.contents, len(basket.contents))


def test_a_team_does_each_job_once_and_ends_when_it_is_freed():
    before, team = set(threading.enumerate()), Team(3)
    workers = set(threading.enumerate()) - before
    basket = Basket(contents=[Item(numbers=np.array([k + 1.0])) for k in range(3)])
    double_all(team, compile_for(double, basket.contents[0]), basket)
    assert [item.numbers[0] / 2**20 for item in basket.contents] == [1, 2, 3]
    del team
    for worker in workers:
        worker.join(60)
    assert len(workers) == 2 and not any(worker.is_alive() for worker in workers)
