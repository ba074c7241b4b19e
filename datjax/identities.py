"""Proposition 1, Remark 1 and the linearised losses, checked in float64 on any model.

Write J for ∂f/∂x, and e(z) for -∂ℓ/∂z: (1 - σ(yz))·y for one logit, onehot(y) - softmax(z) for
several. With L_x = e(J·x)ᵀJ, the paper states

    Proposition 1   Penalty_IRM = (E[L_x·x])²   and   Penalty_DAT = ‖E[L_x]‖   in each domain,
    Remark 1        Penalty_LDAT² = ε²·Penalty_IRM                             for each example.

Its proof takes f(x) = J·x, which holds exactly if f is positively homogeneous of degree 1: if
f(t·x) = t·f(x) for all t > 0. With the remainder r = f(x) - J·x, e = e(f(x)) and L_x = eᵀJ, every
network satisfies

    Penalty_IRM = (E[L_x·x + e·r])²,   Penalty_DAT = ‖E[L_x]‖,
    Penalty_LDAT² = ε²·(±√Penalty_IRM - e·r)², with the sign of e·f(x).

The penalties come from `datjax.objectives`. The other side uses none of that code: only products
with J, which is never stored. Both come from reverse mode, which is all that a `jax.custom_vjp`
such as the ResNets' max pool has.
"""

import dataclasses
import functools
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from datjax import objectives, steps
from datjax.core.batches import Model
from datjax.core.jacobians import jacobian_times
from datjax.core.losses import over_domains
from datjax.core.modules import as_network, is_linen, module_network
from datjax.perturbations import ascend

__all__ = ["Check", "DomainTerms", "Linearization", "Residuals", "check", "linearization_errors"]

Cause = Literal["offset", "curvature", "mixing", "low precision", "saturation"]
Terms = dict[str, Array]
Apply = Callable[[Any, Array], Array]  # (params, inputs) -> logits

EXPLANATIONS: dict[Cause, str] = {
    "offset": "f is piecewise linear, but biases or shifts make f(x) ≠ J·x.",
    "curvature": "a curved activation or a normalisation makes f(x) ≠ J·x.",
    "mixing": "an example's logits depend on its batch, as in ARM, MTL or live batch norm.",
    "low precision": "f(x) = J·x holds as closely as f's own rounding allows.",
    "saturation": "f(x) = J·x holds, but the penalties are too near zero for float64 to resolve.",
}
NEGLIGIBLE = 1e-10  # far above the rounding of float64, and far below that of float32
MAX_ASCENTS = 500


class Trained(Protocol):
    """The part of a `datjax.Model` that `check` uses."""

    @property
    def classes(self) -> np.ndarray: ...
    @property
    def params(self) -> Any: ...
    def prepare(self, x: Any) -> Array: ...
    def apply(self, params: Any, inputs: Array) -> Array: ...


@dataclasses.dataclass(frozen=True)
class Residuals:
    """How far the two sides of each statement are apart, as Σ|left - right| / Σ penalty.

    The sums are over domains for Proposition 1, and over examples for Remark 1.

    Attributes:
        irm: The residual of Proposition 1's statement on IRM's penalty.
        dat: That of its statement on DAT's penalty.
        remark: That of Remark 1.
    """

    irm: float
    dat: float
    remark: float


@dataclasses.dataclass(frozen=True)
class DomainTerms:
    """The terms of the corrected Proposition 1 in one domain.

    Attributes:
        irm_penalty: Eq 4, which equals (`l_dot_x` + `e_dot_r`)².
        dat_penalty: Eq 10, which equals ‖E[L_x]‖.
        l_dot_x: E[L_x·x].
        e_dot_r: E[e·r], the part of IRM's slope that the remainder makes.
        remainder: ‖f(x) - J·x‖ / ‖f(x)‖.
    """

    irm_penalty: float
    dat_penalty: float
    l_dot_x: float
    e_dot_r: float
    remainder: float


@dataclasses.dataclass(frozen=True)
class Check:
    """The result of `check`. Print it for a summary.

    Attributes:
        printed: The residuals of the paper's statements.
        corrected: The residuals of the identities with the remainder.
        remainder: ‖f(x) - J·x‖ / ‖f(x)‖.
        rounding: The relative rounding error of f: about 1e-16 if it computes in float64.
        cause: The cause of the printed residuals: `"offset"`, `"curvature"`, `"mixing"`,
            `"low precision"` or `"saturation"`. None if they are negligible.
        by_domain: Both penalties and E[L_x·x], under each domain's name, or else its number.
        zero_biases: Whether f(x) = J·x holds only because some of f's arrays are all zero, as the
            biases of a new network are.
    """

    printed: Residuals
    corrected: Residuals
    remainder: float
    rounding: float
    cause: Cause | None
    by_domain: dict[Any, DomainTerms] = dataclasses.field(default_factory=dict)
    zero_biases: bool = False

    def __str__(self) -> str:
        names = ("Proposition 1, IRM", "Proposition 1, DAT", "Remark 1")
        residuals = map(dataclasses.astuple, (self.printed, self.corrected))
        table = [f"{'Relative residual':<20}{'as printed':>12}{'corrected':>12}"] + [
            f"{name:<20}{printed:>12.1e}{corrected:>12.1e}"
            for name, printed, corrected in zip(names, *residuals, strict=True)
        ]
        notes = [textwrap.fill(note, 80) for note in self._notes()]
        return "\n".join([*table, *self._domain_table(), *notes])

    def _domain_table(self) -> list[str]:
        if not self.by_domain:
            return []
        headings = "IRM penalty", "DAT penalty", "E[L·x]", "E[e·r]", "remainder"
        lines = ["", f"{'Domain':<20}" + "".join(f"{heading:>12}" for heading in headings)]
        for name, terms in self.by_domain.items():
            figures = "".join(f"{value:>12.3g}" for value in dataclasses.astuple(terms))
            lines.append(f"{name!s:<20}{figures}")
        return [*lines, ""]

    def _notes(self) -> list[str]:
        notes = [f"The remainder f(x) - J·x is {self.remainder:.1e} of f(x)."]
        if self.cause is None:
            notes.append(
                "The statements hold as printed. They do wherever f(t·x) = t·f(x) for t > 0, which "
                "any bias that is not zero ends."
            )
        else:
            if self.cause not in ("low precision", "saturation"):
                notes.append("The statements do not hold as printed.")
            notes.append(f"Cause ({self.cause}): {EXPLANATIONS[self.cause]}")
        if self.zero_biases:
            notes.append(
                "f(x) = J·x only because f's biases or shifts are all zero, as a new network's "
                "are. Training moves them, and the statements then fail as printed."
            )
        if max(dataclasses.astuple(self.corrected)) > max(NEGLIGIBLE, 100 * self.rounding):
            notes.append(
                "The corrected identities are not confirmed: their residuals are above rounding. "
                "That happens where f is so sure of every label that the penalties are near zero."
            )
        elif self.cause:
            notes.append("The corrected identities hold.")
        if self.rounding > NEGLIGIBLE:
            notes.append(
                f"f computes in less than float64 and rounds at about {self.rounding:.0e}, which "
                "limits these figures. For sharper ones, make its parameters and dtype float64."
            )
        return notes


@dataclasses.dataclass(frozen=True)
class Linearization:
    """How far an adversarial loss is from ERM's loss + ε·penalty.

    Attributes:
        eps: The radii.
        errors: The absolute error at each.
        slope: Of log error against log ε: 2 if the linearisation is right.
        converged: Whether the inner ascent came to rest at every ε.
    """

    eps: tuple[float, ...]
    errors: tuple[float, ...]
    slope: float
    converged: bool


def check(f: Any, x: Any, y: Any, domains: Any = None, *, state: Any = None) -> Check:
    """Measure both sides of Proposition 1 and Remark 1 for `f`, and name the cause of any gap.

    As the statements have it, `f` sees one domain at a time for Proposition 1 and one example at a
    time for Remark 1. Its parameters may be float32.

    Args:
        f: A `datjax.Model`, which is checked as a function of its prepared inputs. Or any function
            from `[n, ...]` inputs to `[n, class]` logits. Or a module of Linen, NNX or Equinox,
            which is checked in evaluation, and is left as it is.
        x: For a `datjax.Model`, what its `predict` takes. Otherwise `[domain, example, ...]`, or
            with `domains`, `[n, ...]`. A domain is one batch, so give a large network few examples.
        y: Each example's label: one of a `datjax.Model`'s `classes`, or else a class's number.
        domains: Each example's domain. Without it, a `datjax.Model`'s examples are one domain.
        state: The `steps.State` in which `f` was trained, where `f` is the network that the steps
            were given. Or a Linen module's variables, or an Equinox module's `State`.

    >>> x, y = np.arange(6.0).reshape(1, 3, 2), np.array([[0, 1, 1]])
    >>> check(lambda rows: rows, x, y).cause is None
    True
    >>> biased = check(lambda rows: rows + jnp.array([[1.0, 0.0]]), x, y)
    >>> biased.cause, biased.printed.irm > 0.1, biased.corrected.irm < 1e-12
    ('offset', True, True)
    """
    if callable(f):
        apply, params = _with_params(f, state)
    else:
        model: Trained = f
        apply, params = model.apply, model.params
        x, y = model.prepare(x), _numbered(y, model.classes)
        domains = np.zeros(len(x), int) if domains is None else domains
    with jax.enable_x64():
        batches = _by_domain(np.asarray(x, np.float64), np.asarray(y), domains)
        first_rows, _ = next(iter(batches.values()))
        wide = _in_float64(apply, params, first_rows)
        # The parameters are an argument: as constants, a large network's would be slow to compile.
        measure = jax.jit(lambda params, *batch: _measure(functools.partial(wide, params), *batch))
        scale = np.mean([np.abs(rows).mean() for rows, _ in batches.values()]) or 1
        measured = []
        for rows, labels in batches.values():
            direction = np.random.default_rng(0).normal(size=rows.shape) * scale
            measured.append(jax.device_get(measure(params, rows, labels, direction)))
    proposition, remark, probes = jax.tree.map(_joined, *measured)
    if not np.isfinite(probes["logits"]).all():
        raise ValueError("f(x) is not finite. Check x and the model's parameters.")
    if np.isnan(probes["losses"]).any():
        raise ValueError("y holds a label that is no class of f. Number the classes from 0.")

    def residuals(irm: Array, dat: Array, ldat: Array) -> Residuals:
        return Residuals(
            irm=_ratio(irm - proposition["irm"], proposition["irm"], order=1),
            dat=_ratio(dat - proposition["dat"], proposition["dat"], order=1),
            remark=_ratio(ldat - remark["ldat squared"], remark["printed"], order=1),
        )

    printed = residuals(proposition["printed irm"], proposition["printed dat"], remark["printed"])
    corrected = residuals(
        proposition["corrected irm"], proposition["corrected dat"], remark["corrected"]
    )
    remainder = _ratio(probes["remainder"], probes["logits"])
    rounding = _ratio(probes["rounding"], probes["slope"])
    cause = _cause(printed, remainder, rounding, probes)
    by_domain = {
        name: DomainTerms(
            irm_penalty=float(terms["irm"]),
            dat_penalty=float(terms["dat"]),
            l_dot_x=float(terms["l dot x"]),
            e_dot_r=float(terms["e dot r"]),
            remainder=_ratio(own_probes["remainder"], own_probes["logits"]),
        )
        for name, (terms, _, own_probes) in zip(batches, measured, strict=True)
    }
    noise = _noise(rounding)
    zero_biases = remainder <= noise and _remainder_with_biases(wide, params, first_rows) > noise
    return Check(printed, corrected, remainder, rounding, cause, by_domain, zero_biases)


def linearization_errors(
    f: Model, x: ArrayLike, y: ArrayLike, eps: Sequence[float] = (1e-1, 1e-2, 1e-3, 1e-4)
) -> dict[str, Linearization]:
    """Measure the errors of Eq 7, 8 and 10 in the l2 ball, under the keys `at`, `uat` and `dat`.

    Each inner maximum is found by projected ascent from zero, run until δ is at rest.

    Args:
        f: A function from `[n, ...]` inputs to `[n, class]` logits. For a `datjax.Model`:
            `functools.partial(model.apply, model.params)`, with prepared inputs.
        x: Inputs, as `[domain, example, ...]`.
        y: Class numbers, as `[domain, example]`.
        eps: Two or more radii.
    """
    radii = tuple(map(float, eps))
    if len(set(radii)) < 2 or min(radii) <= 0:
        raise ValueError(f"A slope needs two or more different positive radii, not {radii}.")
    with jax.enable_x64():
        x, y = jnp.asarray(x, jnp.float64), jnp.asarray(y)
        objectives.check_batch(x, y)
        apply, params = _with_params(f, None)
        f = functools.partial(_in_float64(apply, params, x[0]), params)
        return {
            "at": _linearization(f, x, y, objectives.at_penalty, radii, batch_dims=2),
            "uat": _linearization(f, x, y, objectives.uat_penalty, radii, batch_dims=0),
            "dat": _linearization(f, x, y, objectives.dat_penalty, radii, batch_dims=1),
        }


def demonstration(seed: int) -> tuple[dict[tuple[str, int], Check], dict[str, Linearization]]:
    """Check random 6-8-8-k networks, by name and k, and linearise the losses of a tanh one."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3, 32, 6))
    checks: dict[tuple[str, int], Check] = {}
    for logits in (1, 5):
        y = rng.integers(max(logits, 2), size=x.shape[:2])
        shapes = [(6, 8), (8, 8), (8, logits)]
        kernels = [rng.normal(size=shape) * np.sqrt(2 / shape[0]) for shape in shapes]
        biases = [rng.normal(size=(1, shape[1])) / 2 for shape in shapes]
        none = [0 * bias for bias in biases]
        networks = {
            "ReLU": functools.partial(_mlp, jax.nn.relu, kernels, none),
            "ReLU + biases": functools.partial(_mlp, jax.nn.relu, kernels, biases),
            "tanh": functools.partial(_mlp, jnp.tanh, kernels, none),
        }
        checks |= {(name, logits): check(f, x, y) for name, f in networks.items()}
    return checks, linearization_errors(networks["tanh"], x, y)


# Both sides of each statement, for one domain: x is [example, ...]


def _measure(f: Model, x: Array, y: Array, direction: Array) -> tuple[Terms, Terms, Terms]:
    return (
        _proposition(f, x, y),
        jax.vmap(functools.partial(_remark, f))(x[:, None], y[:, None]),
        _probes(f, x, y, direction),
    )


def _proposition(f: Model, x: Array, y: Array) -> Terms:
    logits, times_jacobian = jax.vjp(f, x)
    linear = jacobian_times(f, x, x)
    error = _error(logits, y)
    (printed,), (corrected,) = times_jacobian(_error(linear, y)), times_jacobian(error)  # L_x
    l_dot_x, e_dot_r = jnp.vdot(corrected, x) / len(x), jnp.vdot(error, logits - linear) / len(x)
    return {
        "irm": objectives.irm_penalty(logits[None], y[None]),
        "dat": objectives.dat_penalty(f, x[None], y[None]),
        "printed irm": (jnp.vdot(printed, x) / len(x)) ** 2,
        "printed dat": jnp.linalg.norm(printed.mean(axis=0).ravel()),
        "l dot x": l_dot_x,
        "e dot r": e_dot_r,
        "corrected irm": (l_dot_x + e_dot_r) ** 2,
        "corrected dat": jnp.linalg.norm(corrected.mean(axis=0).ravel()),
    }


def _remark(f: Model, x: Array, y: Array) -> Terms:
    """Return both sides of Remark 1 for one example. ε scales them alike, so it is 1."""
    logits, linear = f(x), jacobian_times(f, x, x)
    error = _error(logits, y)
    irm = objectives.irm_penalty(logits[None], y[None])
    signed_root = jnp.sign(jnp.vdot(error, logits)) * jnp.sqrt(irm)
    return {
        "ldat squared": objectives.linearized_dat_penalty(f, x[None], y[None], eps=1.0) ** 2,
        "printed": irm,
        "corrected": (signed_root - jnp.vdot(error, logits - linear)) ** 2,
    }


def _error(logits: Array, y: Array) -> Array:
    """Return e(z) = -∂ℓ/∂z, from its formula."""
    if logits.shape[1] > 1:
        return jax.nn.one_hot(y, logits.shape[1], dtype=logits.dtype) - jax.nn.softmax(logits)
    sign = jnp.where(y[:, None] > 0, 1.0, -1.0)
    return jax.nn.sigmoid(-sign * logits) * sign


# The cause of a residual


def _probes(f: Model, x: Array, y: Array, direction: Array) -> Terms:
    logits, linear = f(x), jacobian_times(f, x, x)
    slope, curvature = jax.jvp(lambda at: jacobian_times(f, at, direction), (x,), (direction,))
    return {
        "logits": logits,
        "losses": objectives.cross_entropy(logits, y),
        "remainder": logits - linear,
        "slope": slope,
        "curvature": curvature,
        # How the odd examples answer a change in the even ones.
        "mixing": (f(x.at[::2].add(direction[::2])) - logits)[1::2],
        # A derivative is additive in its direction, so all that is left here is rounding.
        "rounding": jacobian_times(f, x, x + direction) - linear - slope,
    }


def _cause(printed: Residuals, remainder: float, rounding: float, probes: Terms) -> Cause | None:
    if all(residual <= NEGLIGIBLE for residual in dataclasses.astuple(printed)):
        return None
    noise = _noise(rounding)
    if _ratio(probes["mixing"], probes["logits"]) > noise:
        return "mixing"
    if remainder > noise:
        return "curvature" if _ratio(probes["curvature"], probes["slope"]) > noise else "offset"
    return "low precision" if rounding > NEGLIGIBLE else "saturation"


def _noise(rounding: float) -> float:
    """Return the largest relative figure that rounding alone explains."""
    return max(NEGLIGIBLE, 4 * rounding)


def _remainder_with_biases(apply: Apply, params: Any, rows: np.ndarray) -> float:
    """Return the relative remainder once each of the network's arrays of zeros has other values."""
    rng = np.random.default_rng(0)

    def is_zeros(array: Any) -> bool:
        return jnp.issubdtype(array.dtype, jnp.floating) and not np.any(np.asarray(array))

    with jax.enable_x64():
        # A traced function's constants are its parameters, even those that a closure hides.
        traced = jax.make_jaxpr(functools.partial(apply, params))(rows)
        if not any(map(is_zeros, traced.consts)):
            return 0.0
        arrays = [
            rng.uniform(0.1, 0.2, array.shape).astype(array.dtype) if is_zeros(array) else array
            for array in traced.consts
        ]

        @jax.jit
        def measure(arrays: list[Array], x: Array) -> tuple[Array, Array]:
            def f(x: Array) -> Array:
                return jax.core.eval_jaxpr(traced.jaxpr, arrays, x)[0]

            return f(x) - jacobian_times(f, x, x), f(x)

        return _ratio(*jax.device_get(measure(arrays, rows)))


def _joined(*parts: Array) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in parts])


def _ratio(part: Array, whole: Array, order: int = 2) -> float:
    """Return ‖part‖ / ‖whole‖, with 0 / 0 = 0."""
    above, below = (float(np.linalg.norm(np.ravel(terms), order)) for terms in (part, whole))
    if below == 0:
        return math.inf if above else 0.0
    return above / below


# The linearised losses


def _linearization(
    f: Model, x: Array, y: Array, penalty: Callable, radii: tuple[float, ...], batch_dims: int
) -> Linearization:
    """Measure one loss's errors. The first `batch_dims` axes of x have a δ of their own."""

    def loss(deltas: Array) -> Array:
        return objectives.erm_loss(f, x + jnp.broadcast_to(deltas, x.shape), y)

    @jax.jit
    def step(deltas: Array, eps: float) -> tuple[Array, Array, Array]:
        moved = ascend(loss, deltas, eps=eps, alpha=eps, batch_dims=batch_dims)
        return moved, loss(deltas), jnp.abs(moved - deltas).max() / eps

    shared_axes = (1,) * (2 - batch_dims)
    start = jnp.zeros((*x.shape[:batch_dims], *shared_axes, *x.shape[2:]), x.dtype)

    def maximum(eps: float) -> tuple[float, bool]:
        deltas = start
        for _ in range(MAX_ASCENTS):
            deltas, value, movement = step(deltas, eps)
            if float(movement) < NEGLIGIBLE:
                return float(value), True
        return float(value), False

    risk, rate = map(float, jax.jit(lambda: (loss(start), penalty(f, x, y)))())
    maxima, at_rest = zip(*map(maximum, radii), strict=True)
    errors = np.abs(np.array(maxima) - risk - rate * np.array(radii))
    slope = np.polyfit(np.log(radii), np.log(errors), 1)[0] if errors.all() else math.nan
    return Linearization(radii, tuple(errors.tolist()), float(slope), all(at_rest))


# The arguments


def _with_params(f: Any, state: Any) -> tuple[Apply, Any]:
    """Return a function or a module as a pure function in evaluation, and its first argument."""
    if is_linen(f) and f.scope is not None and state is None:
        f, state = f.unbind()
    if isinstance(state, steps.State):
        is_stateful = state.model_state is not None
        network, variables = as_network(f, is_stateful), (state.params, state.model_state)
    elif module := module_network(f):
        holds_params = not is_linen(getattr(f, "__self__", f))
        network = module
        variables = module.split(f, state) if holds_params else module.split(state, None)
    elif state is None:
        return lambda params, rows: f(rows), ()
    else:
        raise TypeError("For a function, state must be the State of a method of datjax.steps.")
    return lambda variables, rows: network.apply(variables[0], variables[1], None, rows)[
        0
    ], variables


def _numbered(y: Any, classes: np.ndarray) -> np.ndarray:
    """Return each label's place in `classes`, which a model that trained on a file has as text."""
    places = {label: place for place, label in enumerate(classes.tolist())}

    def place(label: Any) -> int:
        is_whole = isinstance(label, float) and label.is_integer()
        as_in_a_file = f"{label:.0f}" if is_whole else str(label).upper()  # 1 for 1.0; TRUE
        for spelling in (label, str(label), as_in_a_file):
            if spelling in places:
                return places[spelling]
        raise ValueError(f"y holds {label!r}, but the model's classes are {list(places)}.")

    return np.array([place(label) for label in np.ravel(np.asarray(y, object)).tolist()], int)


def _by_domain(
    x: np.ndarray, y: np.ndarray, domains: Any
) -> dict[Any, tuple[np.ndarray, np.ndarray]]:
    """Return each domain's inputs and labels, under its name or else its number."""
    if domains is None:
        objectives.check_batch(jnp.asarray(x), jnp.asarray(y))
        return dict(enumerate(zip(x, y, strict=True)))
    names = np.asarray(domains).astype(str).ravel()
    if not 0 < len(x) == len(y) == len(names):
        raise ValueError(
            f"x has {len(x)} examples, y {len(y)} and domains {len(names)}. Give each the same "
            "number, and at least one."
        )
    # Names of mixed types can be compared only as text, but each keeps its own type as a key.
    texts, firsts = np.unique(names, return_index=True)
    keys = np.ravel(np.asarray(domains, object))[firsts].tolist()
    return {
        key: (x[names == text], y[names == text]) for key, text in zip(keys, texts, strict=True)
    }


def _in_float64(apply: Apply, params: Any, rows: ArrayLike) -> Apply:
    """Return `apply` as a function from float64 inputs like `rows` to float64 logits."""

    def taking(dtype: DTypeLike) -> Apply:
        def cast(leaf: Array) -> Array:
            is_floating = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            return jnp.asarray(leaf).astype(dtype) if is_floating else leaf

        def logits(params: Any, rows: Array) -> Array:
            f = functools.partial(apply, jax.tree.map(cast, params))
            return over_domains(f, cast(rows)[None])[0][0].astype(jnp.float64)

        return logits

    try:
        jax.eval_shape(taking(jnp.float64), params, rows)
    except TypeError:  # `lax.conv`, unlike `@`, does not promote float32 weights to the input
        return taking(jnp.float32)
    return taking(jnp.float64)


def _mlp(activation: Callable, kernels: Sequence, biases: Sequence, rows: Array) -> Array:
    for kernel, bias in zip(kernels[:-1], biases[:-1], strict=True):
        rows = activation(rows @ kernel + bias)
    return rows @ kernels[-1] + biases[-1]
