"""Compiled matrix routines: plain loops for small matrices, LAPACK and BLAS for large ones.

Each takes the words of a `Routine`. After the addresses come the number of matrices, their sizes, and for
a library the address of its function and that function's constant arguments, which Fortran takes by
reference. Fortran sees a C-ordered matrix as its transpose, so our lower triangle is its upper one.
"""

import math
from typing import Any

import numpy as np

from ppl.native.jit import inline
from ppl.native.memory import address, call, copy_bytes, pointer


@inline
def _fail(out: Any, size: int) -> int:
    for i in range(size):
        out[i] = math.nan
    return 1


def small_cholesky(words: Any) -> int:
    count, n, status = words[2], words[3], 0
    for block in range(count):
        out = pointer(words[0] + 8 * block * n * n, np.float64)
        a = pointer(words[1] + 8 * block * n * n, np.float64)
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


def large_cholesky(words: Any) -> int:
    count, n, status, at = words[2], words[3], 0, address(words)
    size, upper, info = at + 8 * 3, at + 8 * 5, at + 8 * 6
    copy_bytes(words[0], words[1], 8 * count * n * n)
    for block in range(count):
        out = pointer(words[0] + 8 * block * n * n, np.float64)
        call(words[4], (upper, size, out, size, info))
        valid = words[6] == 0
        for i in range(n):
            valid &= out[i * n + i] < math.inf  # LAPACK lets NaN through.
            for j in range(i + 1, n):
                out[i * n + j] = 0.0
        if not valid:
            status = _fail(out, n * n)
    return status


def small_inverse(words: Any) -> int:
    """X = inverse(L L') from X L = inverse(L'), whose lower triangle is known: 1 / diagonal, and zeros."""
    count, n = words[2], words[3]
    for block in range(count):
        out = pointer(words[0] + 8 * block * n * n, np.float64)
        factor = pointer(words[1] + 8 * block * n * n, np.float64)
        for j in range(n - 1, -1, -1):
            scale = 1 / factor[j * n + j]
            for i in range(n - 1, j - 1, -1):
                rest = scale if i == j else 0.0
                for k in range(n - 1, j, -1):
                    rest -= out[i * n + k] * factor[k * n + j]
                out[i * n + j] = out[j * n + i] = rest * scale
    return 0


def large_inverse(words: Any) -> int:
    count, n, at = words[2], words[3], address(words)
    size, upper, info = at + 8 * 3, at + 8 * 5, at + 8 * 6
    copy_bytes(words[0], words[1], 8 * count * n * n)
    for block in range(count):
        out = pointer(words[0] + 8 * block * n * n, np.float64)
        call(words[4], (upper, size, out, size, info))
        for i in range(n):
            for j in range(i):
                out[j * n + i] = out[i * n + j]
        if words[6]:
            _fail(out, n * n)
    return 0


def small_triangular(words: Any) -> int:
    count, n, rows, transposed = words[3], words[4], words[5], words[6]
    # The transposed system is the plain one, read from its last element backwards and by columns.
    first, step = (n - 1, -1) if transposed else (0, 1)
    down, along = (-1, -n) if transposed else (n, 1)
    for block in range(count):
        out = pointer(words[0] + 8 * (block * rows * n + first), np.float64)
        factor = pointer(words[1] + 8 * (block * n * n + first * (n + 1)), np.float64)
        b = pointer(words[2] + 8 * (block * rows * n + first), np.float64)
        for i in range(n):
            scale = 1 / factor[i * (down + along)]
            for row in range(rows):
                rest = b[row * n + i * step]
                for k in range(i):
                    rest -= factor[i * down + k * along] * out[row * n + k * step]
                out[row * n + i * step] = rest * scale
    return 0


def large_triangular(words: Any) -> int:
    count, n, rows, at = words[3], words[4], words[5], address(words)
    size, columns = at + 8 * 4, at + 8 * 5
    left, upper, transpose, plain, one = at + 8 * 7, at + 8 * 8, at + 8 * 9, at + 8 * 10, at + 8 * 11
    copy_bytes(words[0], words[2], 8 * count * rows * n)
    for block in range(count):
        out, factor = words[0] + 8 * block * rows * n, words[1] + 8 * block * n * n
        call(words[6], (left, upper, transpose, plain, size, columns, one, factor, size, out, size))
    return 0


def product(words: Any) -> int:
    count, m, k, n, at = words[3], words[4], words[5], words[6], address(words)
    rows, inner, columns = at + 8 * 4, at + 8 * 5, at + 8 * 6
    form_a, step_a, form_b, step_b = at + 8 * 8, at + 8 * 9, at + 8 * 10, at + 8 * 11
    one, zero = at + 8 * 12, at + 8 * 13
    for block in range(count):
        out, a, b = words[0] + 8 * block * m * n, words[1] + 8 * block * m * k, words[2] + 8 * block * k * n
        call(words[7], (form_b, form_a, columns, rows, inner, one, b, step_b, a, step_a, zero, out, columns))
    return 0


def solve(words: Any) -> int:
    count, n, rows, status, at = words[3], words[4], words[5], 0, address(words)
    size, columns, transpose, info = at + 8 * 4, at + 8 * 5, at + 8 * 8, at + 8 * 9
    factors, pivots = words[10], words[10] + 8 * n * n
    copy_bytes(words[0], words[2], 8 * count * rows * n)
    for block in range(count):
        out = pointer(words[0] + 8 * block * rows * n, np.float64)
        copy_bytes(factors, words[1] + 8 * block * n * n, 8 * n * n)
        call(words[6], (size, size, factors, size, pivots, info))
        if words[9]:
            status = _fail(out, rows * n)
        else:
            call(words[7], (transpose, size, columns, factors, size, pivots, out, size, info))
    return status


def log_determinant(words: Any) -> int:
    count, n, at = words[2], words[3], address(words)
    size, info = at + 8 * 3, at + 8 * 5
    out, factors = pointer(words[0], np.float64), pointer(words[6], np.float64)
    pivots = pointer(words[6] + 8 * n * n, np.int32)
    for block in range(count):
        copy_bytes(words[6], words[1] + 8 * block * n * n, 8 * n * n)
        call(words[4], (size, size, factors, size, pivots, info))
        sign, total = 1.0, 0.0
        for i in range(n):
            sign *= np.sign(factors[i * n + i]) * (1 if pivots[i] == i + 1 else -1)
            total += math.log(abs(factors[i * n + i]))
        out[2 * block], out[2 * block + 1] = sign, total
    return 0
