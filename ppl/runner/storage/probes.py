"""Numeric probes: comparing what a model computes now with what it computed when a checkpoint was written.

Processors and releases round differently, so no hash will do. An array is stored as a `sketch`, a few sums with
random weights, and compared within a tolerance. That tolerance widens where the result is sensitive to rounding,
which is measured by computing it again from `perturbed` inputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl.compiler.program import Program
from ppl.expressions.graph.node import Const, Node, evaluate, inputs_of, walk
from ppl.expressions.ode.solve import Solution
from ppl.modeling.joint import Model
from ppl.native.memory import Array, aligned_copy

TOLERANCE = 1e-10
"""Relative to the Euclidean norm of the numbers in one sum."""
COMPILED_TOLERANCE = 1e-8
"""Between NumPy and compiled code, which sums in another order and has its own special functions."""
SOLVER_TOLERANCE = 1e-4
"""Between the ODE solvers of two releases."""
_SAFETY = 30  # The tolerance, in multiples of the change that `perturbed` inputs make.
_MOST_SUMS, _LEAST_TERMS = 64, 256
_LARGE_FIELD = 2**18  # NumPy would take a hundred bytes a site, so larger fields are probed by compiled code.
_CHECKED_DRAWS, _CHECKED_NUMBERS = 500, 2**22


def sketch(values: Any) -> list[float]:
    """A weighted sum of each stretch of an array. The weights never change, as NumPy promises of RandomState."""
    size = np.size(values)
    if size < _MOST_SUMS:
        return _compressed(np.ravel(values)).tolist()  # type: ignore[no-any-return]
    stretches = _stretches(values)
    weights = np.random.RandomState(0).uniform(-1, 1, len(stretches[0]))
    weights += np.sign(weights)
    return [float(weights[: len(stretch)] @ _compressed(stretch)) for stretch in stretches]


def matches(
    stored: Sequence[float], values: Any, shifted: Any = None, tolerance: float = TOLERANCE, floor: float = 0
) -> bool:
    """Whether an array has this sketch, up to rounding. `shifted` is the array as computed from perturbed inputs."""
    found = sketch(values)
    if found == stored or len(found) != len(stored):
        return found == stored
    shifted = perturbed(values) if shifted is None else shifted
    for then, now, own, other in zip(stored, found, _stretches(values), _stretches(shifted)):
        own, other = _compressed(own), _compressed(other)
        if abs(then - now) > tolerance * np.linalg.norm(own) + _SAFETY * np.linalg.norm(other - own) + floor:
            return False
    return True


def _stretches(values: Any) -> list[Array]:
    flat = np.ravel(values)
    count = flat.size if flat.size < _MOST_SUMS else min(_MOST_SUMS, flat.size // _LEAST_TERMS + 1)
    return np.array_split(flat, count)


def _compressed(values: Array) -> Array:
    """Large numbers as logarithms, so that they hide no small ones; NaN and infinities as distinct numbers."""
    return np.asarray(np.fmin(np.clip(np.arcsinh(values, dtype=float), -800, 800), 900))


def perturbed(values: Any) -> Array:
    """The numbers with their last digits changed, in single precision if they seem to have been computed in it.

    Equal numbers stay equal, and round ones, such as 3 and 0.25, stay as they are.
    """
    flat = np.ravel(values).astype(float)
    bits = np.abs(flat).view(np.uint64)
    exact = (flat == np.rint(flat)) | (bits % 2**40 == 0)
    single = not (bits[~exact] % 2**29).any()
    noise = (bits * np.uint64(0x9E3779B97F4A7C15)) / 2.0**63 - 1  # Multiplicative hashing, onto (-1, 1).
    return np.where(exact, flat, flat * (1 + (1e-6 if single else 1e-14) * noise)).reshape(np.shape(values))


def quantities(model: Model) -> list[tuple[str, Node]]:
    """All that a model computes from its latent variables: terms, energies and derived quantities."""
    recorded = {**model.energies, **model.derived}
    return [*model.terms.items(), *zip(recorded, model.bind([v.node for v in recorded.values()]))]


def probe(model: Model, point: Mapping[str, Array]) -> list[list[float]]:
    """A sketch of each of the `quantities` at a value for each latent variable, on the user's scale."""
    try:
        return [sketch(values) for values in _computed(model, point)]
    except Exception:  # A derived quantity may call a function of the user's that refuses a starting point.
        return []


def changed_at(
    model: Model, point: Mapping[str, Array], stored: Sequence[Sequence[float]], tolerance: float
) -> str | None:
    """The name of a quantity that is no longer what `probe` found at this point, if there is one."""
    found = _computed(model, point) if stored else []
    if [*map(sketch, found)] == stored:
        return None
    named = quantities(model)
    shifted = found if _is_large(model) else _shifted([node for _, node in named], _inputs(model, point))
    for (name, _), then, now, other in zip(named, stored, found, shifted):
        if not matches(then, now, other, tolerance):
            return name
    return None


def changed_in_draws(model: Model, draws: Mapping[str, Array], lp: Array | None) -> str | None:
    """The name of a stored quantity that the model no longer computes from the stored latent variables, if any."""
    named = quantities(model)
    largest = max((node.size for node in walk(node for _, node in named)), default=1)
    chains, length = next(iter(draws.values())).shape[:2] if draws else (0, 0)
    count = min(chains * length, _CHECKED_DRAWS, _CHECKED_NUMBERS // max(largest, 1))
    if not count:
        return None
    rows = np.divmod(np.linspace(0, chains * length - 1, count).astype(int), length)
    inputs = _inputs(model, {name: draws[name][rows] for name in model.latents if name in draws})
    checks = [(name, [node], draws[name]) for name, node in named[len(model.terms) :] if name in draws]
    checks += [] if lp is None else [("lp", [*model.terms.values()], lp)]
    tolerance = max(COMPILED_TOLERANCE, tolerance_across_releases(model))
    for name, nodes, stored in checks:
        if inputs.keys() >= set(inputs_of(nodes)):
            then = stored[rows]
            now, other = (
                sum(part.reshape(len(part), -1).sum(1) for part in parts) if stored is lp else parts[0]
                for parts in (evaluate(nodes, inputs, True), _shifted(nodes, inputs, True))
            )
            # A stored value may have been rounded onto the edge of its support.
            usable = np.isfinite(now) & np.isfinite(then)
            then, now, other = (np.where(usable, x, 0) for x in (then, now, other))
            if not matches(sketch(then), now, other, tolerance, tolerance):
                return name
    return None


def tolerance_across_releases(model: Model) -> float:
    solves = any(isinstance(node.op, Solution) for node in walk(node for _, node in quantities(model)))
    return SOLVER_TOLERANCE if solves else TOLERANCE


def _is_large(model: Model) -> bool:
    return any(field.node.size > _LARGE_FIELD for field in model.fields.values())


def _inputs(model: Model, point: Mapping[str, Array]) -> dict[Node, Array]:
    return {model.variables[name].node: aligned_copy(np.asarray(x), float) for name, x in point.items()}


def _computed(model: Model, point: Mapping[str, Array]) -> list[Array]:
    nodes, inputs = [node for _, node in quantities(model)], _inputs(model, point)
    if not _is_large(model):
        return evaluate(nodes, inputs)
    context = model.cached("probe", lambda: Program(outputs=nodes)).bind(inputs)
    context()
    return [output.copy() for output in context.outputs]


def _shifted(nodes: Sequence[Node], inputs: Mapping[Node, Array], batched: bool = False) -> list[Array]:
    """The nodes' values when the inputs and all data are perturbed."""
    data = {n: n.op.value[None] if batched else n.op.value for n in walk(nodes) if isinstance(n.op, Const)}
    return evaluate(nodes, {node: perturbed(x) for node, x in {**data, **inputs}.items()}, batched)
