"""Running a NumPy function on tensors, by the evaluator and by compiled code."""

import numpy as np

from ppl.compiler.program import Program
from ppl.expressions.graph.node import evaluate, placeholder
from ppl.expressions.numpy_api.tensor import Tensor, as_node


def traced(function, *arrays):
    """The function's graph, and a value for each of its inputs."""
    inputs = {}
    for k, array in enumerate(map(np.asarray, arrays)):
        whole = array.dtype.kind == "i"
        limits = (float(array.min()), float(array.max())) if whole else (-np.inf, np.inf)
        node = placeholder(f"x{k}", array.shape, "int" if whole else "float", limits)
        inputs[node] = np.array(array, float, order="C")
    return as_node(function(*map(Tensor, inputs))), inputs


def compiled(nodes, inputs):
    context = Program(outputs=nodes).bind(inputs)
    context()
    context()  # Nothing may be left over from the first call.
    return context.outputs


def assert_compiles_faithfully(nodes, inputs, rtol=1e-11, atol=1e-11):
    for actual, expected in zip(compiled(nodes, inputs), evaluate(nodes, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, strict=True)


def central_differences(function, x, step=1e-6):
    x = np.array(x, float)
    slopes = np.empty(x.shape)
    for index in np.ndindex(x.shape):
        move = np.zeros(x.shape)
        move[index] = step
        slopes[index] = (function(x + move) - function(x - move)) / (2 * step)
    return slopes
