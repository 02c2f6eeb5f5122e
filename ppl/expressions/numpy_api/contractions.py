"""`np.einsum` and its relatives on tensors, as matrix products of two operands at a time."""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl.expressions.graph import movement
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import broadcast_to, moveaxis, reshape
from ppl.expressions.numpy_api.tensor import SPELLINGS, Operand, Tensor, as_tensor, spelt


class _Indexed(NamedTuple):
    """An operand, with a distinct letter for each axis."""

    tensor: Tensor
    letters: str

    def summed(self, keep: str) -> "_Indexed":
        axes = tuple(k for k, letter in enumerate(self.letters) if letter not in keep)
        tensor = reductions.sum(self.tensor, axes) if axes else self.tensor
        return _Indexed(tensor, "".join(letter for letter in self.letters if letter in keep))

    def arranged(self, letters: str) -> Tensor:
        """With its axes in this order, and one of length 1 for each letter that it lacks."""
        ordered = self.tensor.transpose([self.letters.index(c) for c in letters if c in self.letters])
        return ordered[tuple(slice(None) if c in self.letters else None for c in letters)]


@spelt("einsum")
def einsum(subscripts: Any, *operands: Operand, optimize: Any = None) -> Tensor:
    """The order of the products is always optimised."""
    if not isinstance(subscripts, str):
        raise TypeError("np.einsum on a model's variables takes its subscripts as text, as in 'ij,j->i'.")
    tensors = [as_tensor(operand) for operand in operands]
    stand_ins = [np.broadcast_to(0.0, tensor.shape) for tensor in tensors]
    path = np.einsum_path(subscripts, *stand_ins, optimize=("greedy", 2**62))[0][1:]  # It checks them too.
    inputs, output = _spelt_out(subscripts, [tensor.ndim for tensor in tensors])
    pending = list(map(_indexed, tensors, inputs))
    for step in path:
        result, *others = (pending.pop(k) for k in sorted(step, reverse=True))
        while others:
            other = others.pop()
            result = _contracted(other, result, output + "".join(x.letters for x in (*pending, *others)))
        pending.append(result)
    return pending[0].summed(output).arranged(output)


def _spelt_out(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The subscripts of the operands and of the result, with unused letters in place of "..."."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    widths = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[: max(widths)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in set(left) if c.isalpha() and left.count(c) == 1))
    elif spare and "..." not in output:
        raise ValueError(f"np.einsum's result needs '...' for the axes that {left!r} leaves unnamed.")
    inputs = [term.replace("...", spare[len(spare) - width :]) for term, width in zip(terms, widths)]
    return inputs, output.replace("...", spare)


def _indexed(tensor: Tensor, letters: str) -> _Indexed:
    """A repeated letter is a diagonal. An axis of length 1 broadcasts, so it is dropped."""
    distinct = "".join(dict.fromkeys(letters))
    node = movement.view(tensor.node, lambda a: np.einsum(f"{letters}->{distinct}", a))
    kept = [(letter, length) for letter, length in zip(distinct, node.shape) if length != 1]
    return _Indexed(reshape(node, [length for _, length in kept]), "".join(letter for letter, _ in kept))


def _contracted(a: _Indexed, b: _Indexed, keep: str) -> _Indexed:
    a, b = a.summed(keep + b.letters), b.summed(keep + a.letters)
    inner, batch = (
        "".join(c for c in a.letters if c in b.letters and (c in keep) == k) for k in (False, True)
    )
    rows, columns = ("".join(c for c in x.letters if c not in inner + batch) for x in (a, b))
    letters = batch + rows + columns
    if not inner or (batch and not (rows and columns)):
        product = a.arranged(letters + inner) * b.arranged(letters + inner)
        return _Indexed(product, letters + inner).summed(letters)
    lengths = dict(zip(a.letters + b.letters, a.tensor.shape + b.tensor.shape))

    def matrices(x: _Indexed, *groups: str) -> Tensor:
        sizes = [math.prod(lengths[c] for c in group) for group in groups if group]
        return reshape(x.arranged("".join(groups)), sizes)

    product = matrices(a, batch, rows, inner) @ matrices(b, batch, inner, columns)
    return _Indexed(reshape(product, [lengths[c] for c in letters]), letters)


@spelt("tensordot")
def tensordot(a: Operand, b: Operand, axes: Any = 2) -> Tensor:
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    first, second = (np.atleast_1d(np.array(side, int)).tolist() for side in pairs)
    count = len(first)
    left, right = moveaxis(a, first, range(-count, 0)), moveaxis(b, second, range(count))
    rows, inner = left.shape[: left.ndim - count], left.shape[left.ndim - count :]
    if inner != right.shape[:count]:
        raise ValueError(f"np.tensordot sums over axes of lengths {inner} and {right.shape[:count]}.")
    size = math.prod(inner)
    return reshape(reshape(left, (-1, size)) @ reshape(right, (size, -1)), rows + right.shape[count:])


@spelt("matrix_power")
def matrix_power(a: Tensor, n: int) -> Tensor:
    """By repeated squaring."""
    if not isinstance(n, int | np.integer) or a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"matrix_power takes square matrices and a whole number, not {a.shape} and {n!r}.")
    if n < 0:
        return matrix_power(SPELLINGS["inv"](a), -n)
    if n < 2:
        return a if n else broadcast_to(np.eye(a.shape[-1]), a.shape)
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@spelt("kron")
def kron(a: Operand, b: Operand) -> Tensor:
    rank = max(np.ndim(a), np.ndim(b))
    outer, inner = ((1,) * (rank - np.ndim(x)) + np.shape(x) for x in (a, b))
    blocks = reshape(a, [m for n in outer for m in (n, 1)]) * reshape(b, [m for n in inner for m in (1, n)])
    return reshape(blocks, [m * n for m, n in zip(outer, inner)])
