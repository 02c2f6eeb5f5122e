"""Compiled matrix routines: plain loops for small matrices, LAPACK and BLAS for large ones.

Each is the function of a `Routine`, on a stack of `count` matrices. Fortran sees a C-ordered matrix as its
transpose, so our lower triangle is its upper one.
"""

import math

import numpy as np

from ppl.native.jit import inline
from ppl.native.memory import Floats, address, call_fortran, copy_bytes, pointer

UPPER, LEFT, PLAIN, TRANSPOSED, VECTORS = b"ULNTV"
_TAYLOR = np.array([1 / math.factorial(k) for k in range(17)])


@inline
def _from(array: Floats, index: int) -> Floats:
    return pointer(address(array) + 8 * index, np.float64)


@inline
def _copy(to: Floats, source: Floats, size: int) -> None:
    copy_bytes(address(to), address(source), 8 * size)


@inline
def _fail(out: Floats, size: int) -> int:
    for i in range(size):
        out[i] = math.nan
    return 1


def small_cholesky(outs: Floats, matrices: Floats, count: int, n: int) -> int:
    status = 0
    for block in range(count):
        out, a = _from(outs, block * n * n), _from(matrices, block * n * n)
        for j in range(n):  # By columns: the sums for the rows of one column do not wait for each other.
            pivot = a[j * n + j]
            for k in range(j):
                pivot -= out[j * n + k] * out[j * n + k]
            if not 0 < pivot < math.inf:
                status = _fail(out, n * n)
                break
            out[j * n + j] = math.sqrt(pivot)
            scale = out[j * n + j] * (1 / pivot)
            for i in range(j + 1, n):
                rest = a[i * n + j]
                for k in range(j):
                    rest -= out[i * n + k] * out[j * n + k]
                out[i * n + j], out[j * n + i] = rest * scale, 0.0
    return status


def large_cholesky(outs: Floats, matrices: Floats, count: int, n: int, dpotrf: int) -> int:
    status = 0
    _copy(outs, matrices, count * n * n)
    for block in range(count):
        out = _from(outs, block * n * n)
        valid = call_fortran(dpotrf, (UPPER, n, out, n)) == 0
        for i in range(n):
            valid &= out[i * n + i] < math.inf  # LAPACK lets NaN through.
            for j in range(i + 1, n):
                out[i * n + j] = 0.0
        if not valid:
            status = _fail(out, n * n)
    return status


def small_inverse(outs: Floats, factors: Floats, count: int, n: int) -> int:
    """X = inverse(L L') from X L = inverse(L'), whose lower triangle is known: 1 / diagonal, and zeros."""
    for block in range(count):
        out, factor = _from(outs, block * n * n), _from(factors, block * n * n)
        for j in range(n - 1, -1, -1):
            scale = 1 / factor[j * n + j]
            for i in range(n - 1, j - 1, -1):
                rest = scale if i == j else 0.0
                for k in range(n - 1, j, -1):
                    rest -= out[i * n + k] * factor[k * n + j]
                out[i * n + j] = out[j * n + i] = rest * scale
    return 0


def large_inverse(outs: Floats, factors: Floats, count: int, n: int, dpotri: int) -> int:
    _copy(outs, factors, count * n * n)
    for block in range(count):
        out = _from(outs, block * n * n)
        failed = call_fortran(dpotri, (UPPER, n, out, n))
        for i in range(n):
            for j in range(i):
                out[j * n + i] = out[i * n + j]
        if failed:
            _fail(out, n * n)
    return 0


def small_triangular(
    outs: Floats, factors: Floats, sides: Floats, count: int, n: int, rows: int, transposed: int
) -> int:
    # The transposed system is the plain one, read from its last element backwards and by columns.
    first, step = (n - 1, -1) if transposed else (0, 1)
    down, along = (-1, -n) if transposed else (n, 1)
    for block in range(count):
        out, b = _from(outs, block * rows * n + first), _from(sides, block * rows * n + first)
        factor = _from(factors, block * n * n + first * (n + 1))
        for i in range(n):
            scale = 1 / factor[i * (down + along)]
            for row in range(rows):
                rest = b[row * n + i * step]
                for k in range(i):
                    rest -= factor[i * down + k * along] * out[row * n + k * step]
                out[row * n + i * step] = rest * scale
    return 0


def large_triangular(
    outs: Floats, factors: Floats, sides: Floats, count: int, n: int, rows: int, transposed: int, dtrsm: int
) -> int:
    form = PLAIN if transposed else TRANSPOSED
    _copy(outs, sides, count * rows * n)
    for block in range(count):
        out, factor = _from(outs, block * rows * n), _from(factors, block * n * n)
        call_fortran(dtrsm, (LEFT, UPPER, form, PLAIN, n, rows, 1.0, factor, n, out, n))
    return 0


def product(
    outs: Floats,
    lefts: Floats,
    rights: Floats,
    count: int,
    m: int,
    k: int,
    n: int,
    flip_a: int,
    flip_b: int,
    dgemm: int,
) -> int:
    form_a, step_a = (TRANSPOSED, m) if flip_a else (PLAIN, k)
    form_b, step_b = (TRANSPOSED, k) if flip_b else (PLAIN, n)
    for block in range(count):
        out, a, b = _from(outs, block * m * n), _from(lefts, block * m * k), _from(rights, block * k * n)
        call_fortran(dgemm, (form_b, form_a, n, m, k, 1.0, b, step_b, a, step_a, 0.0, out, n))
    return 0


def solve(
    outs: Floats,
    matrices: Floats,
    sides: Floats,
    count: int,
    n: int,
    rows: int,
    dgetrf: int,
    dgetrs: int,
    factors: Floats,
) -> int:
    pivots, status = _from(factors, n * n), 0
    _copy(outs, sides, count * rows * n)
    for block in range(count):
        out = _from(outs, block * rows * n)
        _copy(factors, _from(matrices, block * n * n), n * n)
        if call_fortran(dgetrf, (n, n, factors, n, pivots)):
            status = _fail(out, rows * n)
        else:
            call_fortran(dgetrs, (TRANSPOSED, n, rows, factors, n, pivots, out, n))
    return status


def log_determinant(out: Floats, matrices: Floats, count: int, n: int, dgetrf: int, factors: Floats) -> int:
    pivots = pointer(address(_from(factors, n * n)), np.int32)
    for block in range(count):
        _copy(factors, _from(matrices, block * n * n), n * n)
        call_fortran(dgetrf, (n, n, factors, n, pivots))
        sign, total = 1.0, 0.0
        words = 2 if n > 1 and pivots[1] == 0 else 1  # A pivot is never 0: that is half of a 64-bit one.
        for i in range(n):
            sign *= np.sign(factors[i * n + i]) * (1 if pivots[i * words] == i + 1 else -1)
            total += math.log(abs(factors[i * n + i]))
        out[2 * block], out[2 * block + 1] = sign, total
    return 0


def eigen(outs: Floats, matrices: Floats, count: int, n: int, room: int, dsyev: int, work: Floats) -> int:
    status = 0
    for block in range(count):
        out = _from(outs, block * n * (n + 1))
        _copy(out, _from(matrices, block * n * n), n * n)
        if call_fortran(dsyev, (VECTORS, UPPER, n, out, n, _from(out, n * n), work, room)):
            status = _fail(out, n * (n + 1))
        for i in range(n):
            sign = -1.0 if out[i * n] < 0 else 1.0
            for j in range(n):
                out[i * n + j] *= sign
    return status


@inline
def _add_product(dgemm: int, out: Floats, a: Floats, b: Floats, n: int, kept: float) -> None:
    """out = kept * out + a b."""
    call_fortran(dgemm, (PLAIN, PLAIN, n, n, n, 1.0, b, n, a, n, kept, out, n))


def exponential(outs: Floats, matrices: Floats, count: int, n: int, dgemm: int, work: Floats) -> int:
    """Scaling and squaring. At a norm of 3/4 or less, Taylor's series to degree 16 is exact to rounding."""
    size = n * n
    first, second, third, fourth = work, _from(work, size), _from(work, 2 * size), _from(work, 3 * size)
    for block in range(count):
        out, a, norm = _from(outs, block * size), _from(matrices, block * size), 0.0
        for i in range(n):
            row = 0.0
            for j in range(n):
                row += abs(a[i * n + j])
            norm = max(norm, row) if row < math.inf else math.inf
        if norm == math.inf:
            _fail(out, size)
            continue
        squarings = max(0, math.ceil(math.log2(norm) - math.log2(0.75))) if norm else 0
        for i in range(size):
            first[i] = a[i] * 0.5**squarings
        _add_product(dgemm, second, first, first, n, 0.0)
        _add_product(dgemm, third, second, first, n, 0.0)
        _add_product(dgemm, fourth, second, second, n, 0.0)
        # Horner's rule in the fourth power (Paterson and Stockmeyer, 1973), between two buffers.
        total, following = out, _from(work, 4 * size)
        for degree in range(12, -1, -4):
            c0, c1, c2, c3 = _TAYLOR[degree], _TAYLOR[degree + 1], _TAYLOR[degree + 2], _TAYLOR[degree + 3]
            c4 = _TAYLOR[16] if degree == 12 else 0.0
            for i in range(size):
                following[i] = c1 * first[i] + c2 * second[i] + c3 * third[i] + c4 * fourth[i]
            for i in range(n):
                following[i * n + i] += c0
            if degree < 12:
                _add_product(dgemm, following, fourth, total, n, 1.0)
            total, following = following, total
        for _ in range(squarings):
            _add_product(dgemm, following, total, total, n, 0.0)
            total, following = following, total
        if squarings % 2:
            _copy(out, total, size)
    return 0
