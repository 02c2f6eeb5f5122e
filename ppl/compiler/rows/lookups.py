"""Cheaper forms of the lookups that remain, such as `mu[z]` for latent labels."""

from ppl.compiler.cost import COSTLY
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Indexed, Read, Strided
from ppl.expressions.graph.node import Node, substitute

FEW = 6
"""Up to this many elements are picked by comparisons, which vectorise; scattered additions would wait on each other."""


def cheaper_lookups(value: Node) -> Node:
    return substitute(substitute([value], {}, _before_lookup), {}, _by_comparison)[0]


def _is_lookup(node: Node) -> bool:
    """Whether it spreads a few continuous values over many rows."""
    indexed = isinstance(node.op, Read) and node.op.placement == Indexed()
    return (
        indexed and node.dtype == "float" and 4 * node.args[0].size <= node.size and not node.args[0].constant
    )


def _before_lookup(node: Node) -> Node:
    if node.op in COSTLY and _is_lookup(node.args[0]):
        source, key = node.args[0].args
        return movement.take(node.op.rebuild(node, [source]), key)
    if node.op is ops.divide and _is_lookup(node.args[1]):
        source, key = node.args[1].args
        return ops.multiply(node.args[0], movement.take(ops.divide(1.0, source), key))
    return node


def _by_comparison(node: Node) -> Node:
    if not _is_lookup(node) or node.args[0].size > FEW:
        return node
    source, key = node.args
    result, *others = (movement.read(source, Strided(k, ()), ()) for k in range(source.size))
    for k, element in enumerate(others, 1):
        result = ops.where(ops.equal(key, k), element, result)
    return movement.broadcast(result, node.shape)
