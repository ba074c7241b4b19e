"""Fitting parameters under Gaussian priors of growing width, with cross-validation of each."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

FOLDS = 5
STEPS = 8  # for each prior, which starts from the solution for the one before
# The lengths that a step tries. The prior alone has curvature 1, so none longer than 1 is needed.
STEP_LENGTHS = np.append(0.6 ** np.arange(23), 0)


class Path(NamedTuple):
    """What each prior gives."""

    parameters: Array  # [prior, parameter], fitted to all rows
    held_out: Array  # [prior, row, output], each row's from the fit that left its fold out


class _Point(NamedTuple):
    """Parameters, with their objective and their outputs."""

    objective: Array
    parameters: Array
    outputs: Array


def cross_validated_path(
    outputs_of: Callable[[Array], Array],
    losses_of: Callable[[Array], Array],
    deviations: Array,
    weights: Array,
) -> Path:
    """Minimise Σ weights · loss + ½ ‖parameters / deviations‖² for each row of `deviations`.

    Args:
        outputs_of: From a vector of parameters to the outputs, as `[row, output]`.
        losses_of: From those outputs to each row's loss.
        deviations: `[prior, parameter]`: positive standard deviations, the narrowest first.
        weights: `[row]`. The rows that count are dealt into the folds in turn.
    """
    fold = (jnp.cumsum(weights > 0) - 1) % FOLDS
    no_outputs = jnp.full_like(jax.eval_shape(outputs_of, deviations[0]), jnp.nan)

    def path_without(left_out: Array) -> _Point:
        counted = jnp.where(fold == left_out, 0, weights)

        def widen(start: Array, deviation: Array) -> tuple[Array, _Point]:
            unscored = _Point(jnp.array(jnp.inf, start.dtype), start, no_outputs)
            best = _descend(outputs_of, lambda z: counted @ losses_of(z), deviation, unscored)
            return best.parameters, best

        return jax.lax.scan(widen, jnp.zeros_like(deviations[0]), deviations)[1]

    fits = jax.vmap(path_without)(jnp.arange(FOLDS + 1))  # the last leaves nothing out
    held_out = fits.outputs[fold, :, jnp.arange(len(fold))].swapaxes(0, 1)
    return Path(fits.parameters[-1], held_out)


def _descend(
    outputs_of: Callable[[Array], Array],
    loss_of: Callable[[Array], Array],
    deviation: Array,
    start: _Point,
) -> _Point:
    """Return the best point that conjugate gradients reach, in units of the prior's deviations.

    A step's length is searched on the linearised outputs, which costs no pass through the model
    and leaves no rate to tune.
    """
    lengths = jnp.asarray(STEP_LENGTHS, deviation.dtype)

    def objective(outputs: Array, position: Array) -> Array:
        return loss_of(outputs) + position @ position / 2

    def step(_: Array, state: tuple[Array, Array, Array, _Point]) -> tuple:
        position, direction, last_gradient, best = state
        outputs, push = jax.linearize(lambda at: outputs_of(deviation * at), position)
        here = _Point(objective(outputs, position), deviation * position, outputs)
        is_better = here.objective < best.objective
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), here, best)

        (gradient,) = jax.linear_transpose(push, position)(jax.grad(loss_of)(outputs))
        gradient += position
        # Polak and Ribière's rule
        memory = gradient @ (gradient - last_gradient) / (last_gradient @ last_gradient + 1e-12)
        direction = jnp.maximum(memory, 0) * direction - gradient
        change = push(direction)
        tried = jax.vmap(lambda t: objective(outputs + t * change, position + t * direction))
        length = lengths[jnp.argmin(tried(lengths))]
        return position + length * direction, jnp.sign(length) * direction, gradient, best

    zero = jnp.zeros_like(deviation)
    return jax.lax.fori_loop(0, STEPS, step, (start.parameters / deviation, zero, zero, start))[-1]
