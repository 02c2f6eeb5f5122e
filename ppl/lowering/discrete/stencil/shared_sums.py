"""Sharing the sums over a large field among threads, as its sweep is shared."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.expressions.graph.node import Node, placeholder, substitute
from ppl.expressions.graph.routines import Routine, compiled
from ppl.lowering.discrete.stencil.blocks import LARGE, PARTS
from ppl.lowering.discrete.stencil.sums import MOST_RESULTS, SCRATCH, StencilSums
from ppl.native.memory import Array, Floats, address, address_of, aligned, call, pointer
from ppl.native.record import Workspace, compile_for
from ppl.native.team import Team, in_parallel

HELPERS = placeholder("/helpers", (2,))
"""The bits of `Helpers.words`."""


class _Job(Workspace):
    arguments: Array  # The field, the code, and the `StencilSums.arguments`.
    results: Array  # A row for each part.
    first: int
    last: int
    scratch: Array


class Helpers(Workspace):
    """One replica's threads for sums. Its `words` are the addresses of a function and of this, its argument."""

    team: Team
    worker: int
    jobs: list[_Job]

    def __init__(self, threads: int) -> None:
        ends = np.linspace(0, PARTS, min(threads, PARTS) + 1).astype(int)
        arguments, results = aligned(7, np.int64), aligned((PARTS, MOST_RESULTS))
        jobs = [
            _Job(
                arguments=arguments,
                results=results,
                first=first,
                last=last,
                scratch=aligned(SCRATCH, np.uint8),
            )
            for first, last in itertools.pairwise(ends)
        ]
        super().__init__(team=Team(len(jobs)), worker=compile_for(_sum_parts, jobs[0]), jobs=jobs)
        self.words = np.array([compile_for(_run, self, int, int), self.address], np.int64).view(float)


def with_shared_sums(nodes: Sequence[Node]) -> list[Node]:
    """The same expressions, with their sums over one large field cut into parts, by its size alone."""

    def shared(node: Node) -> Node:
        if (
            isinstance(node.op, StencilSums)
            and len(node.args) == node.op.code.rows == 1
            and node.op.code.stencil.n >= LARGE
        ):
            return Node(_SharedSums(node.op), (*node.args, HELPERS), node.shape, node.dtype)
        return node

    return substitute(nodes, {}, shared)


@dataclass(frozen=True)
class _SharedSums(Routine):
    sums: StencilSums
    reads_codes = True

    def evaluate(self, node: Node, *values: Any) -> Array:
        return self.sums.evaluate(self.sums(node.args[:1]), values[0])

    def address(self, node: Node) -> int:
        return compiled(_sum_in_parts)

    @functools.cached_property
    def _arguments(self) -> Array:
        return np.array([self.sums.code.code.address, *self.sums.arguments], np.int64)

    def sizes(self, node: Node) -> tuple[int, ...]:
        return address_of(self._arguments), node.size


def _sum_in_parts(out: Floats, field: int, words: int, arguments: int, count: int) -> int:
    run, helpers = pointer(words, np.int64)[0], pointer(words, np.int64)[1]
    results = pointer(call(run, (helpers, field, arguments)), np.float64)
    for k in range(count):
        out[k] = 0.0
        for part in range(PARTS):
            out[k] += results[part * MOST_RESULTS + k]
    return 0


def _run(helpers: Helpers, field: int, arguments: int) -> int:
    """Returns the address of the parts' results."""
    first = helpers.jobs[0]
    first.arguments[0] = field
    for k in range(1, first.arguments.size):
        first.arguments[k] = pointer(arguments, np.int64)[k - 1]
    in_parallel(helpers.team, helpers.worker, helpers.jobs, len(helpers.jobs))
    return int(address(first.results))


def _sum_parts(job: _Job) -> int:
    own = job.arguments
    field, code, start, addresses, visits, count, last = (
        own[0],
        own[1],
        own[2],
        own[3],
        own[4],
        own[5],
        own[6],
    )
    for part in range(job.first, job.last):
        begin, end = count * part // PARTS, count * (part + 1) // PARTS
        out = address(job.results) + 8 * MOST_RESULTS * part
        call(code, (out, field, start, addresses, visits + 8 * begin, end - begin, last, job.scratch))
    return 0
