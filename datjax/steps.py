"""Training steps for ERM, IRM, AT, UAT and DAT, each a pair of pure functions `init` and `step`.

    method = steps.dat(apply, optax.adam(1e-3), eps=0.5, alpha=0.05)
    state = method.init(key, params, delta_shape=(3, 8))
    state, metrics = jax.jit(method.step)(state, x, y)

The first argument is the network, and `init` gets its parameters:

- a function `apply(params, x) -> logits`, and any pytree;
- a Linen module, and the variables that its `init` returned;
- an NNX or Equinox module, and that module again. An Equinox module with batch norm also needs
  `model_state=`, the state that `make_with_state` returned.

A module's batch norm and dropout need nothing more. A batch is as in `datjax.objectives`, and
`step` also takes its `domains=` and `weights=`. Every method takes these keywords:

- `loss`: `(outputs, y) -> [n]` or `[n, token]`, in place of the cross-entropy.
- `num_domains`: of flat batches, under `jit`. DAT's δs tell it.
- `axis_name`: under `pmap` or `shard_map`, the axis whose replicas make up one batch. Each replica
  has the whole state, and gets the same new state and metrics.
- `has_aux`: the network returns `(logits, aux)`, and `aux` becomes the metric of that name.
- `stateful`: the function is `apply(params, model_state, key, x) -> (logits, model_state)`, and
  `init` takes the first `model_state=`. In evaluation, `key` is None.

The metrics always hold `loss`, whose gradient the optimiser was given.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypedDict, Unpack, get_args

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from datjax import objectives
from datjax.core import meshes, orders
from datjax.core.batches import Layout, Model, PyTree, average, lay_out, leading
from datjax.core.loops import in_turn, member
from datjax.core.losses import ExampleLoss, Targets
from datjax.core.modules import as_network
from datjax.core.orders import Order, value_and_gradient
from datjax.objectives import Estimator
from datjax.perturbations import (
    Bounds,
    Norm,
    Scheduled,
    Shapes,
    ascent_step,
    ball_norm,
    check_lengths,
    check_norm,
    dual_norm,
    init_deltas,
    is_shape,
    project,
    value_at,
)

__all__ = ["Method", "State", "at", "dat", "erm", "irm", "predict", "uat"]

Metrics = dict[str, Any]
KEY_KIND = "threefry2x32"


class State(NamedTuple):
    """All that lasts from step to step, as a pytree of plain arrays.

    Attributes:
        params: What the optimiser trains.
        opt_state: The optimiser's state.
        deltas: DAT's δs as `[domain, ...]`, or UAT's one δ. None for the other methods.
        step: The number of steps that were taken.
        model_state: The rest of the network, such as batch norm's statistics. None for a function
            that is not `stateful`.
        ascent_state: The state of `ascent`, if there is one.
        key: The data of the key from which, with `step`, each step's dropout derives.
    """

    params: PyTree
    opt_state: PyTree
    deltas: PyTree
    step: Array
    model_state: PyTree
    ascent_state: PyTree
    key: Array


class Method(NamedTuple):
    """A way to train, as two pure functions.

    Attributes:
        init: `(key, params, *, model_state=None) -> State`. Those of DAT and UAT also need
            `delta_shape`.
        step: `(state, x, y, *, domains=None, weights=None) -> (state, metrics)`.
    """

    init: Callable[..., State]
    step: Callable[..., tuple[State, Metrics]]


class Options(TypedDict, total=False):
    """The keywords that every method takes."""

    loss: ExampleLoss | None
    num_domains: int | None
    axis_name: Hashable | None
    has_aux: bool
    stateful: bool


def erm(apply: Any, optimiser: optax.GradientTransformation, **options: Unpack[Options]) -> Method:
    """Return empirical risk minimisation, which descends `objectives.erm_loss`."""
    trainer = _Trainer(apply, optimiser, **options)

    def update(state: State, batch: _Batch) -> tuple[State, Metrics]:
        def loss(f: Model) -> tuple[Array, tuple[_Pass, Metrics]]:
            value, result = trainer.targets(batch).mean_risk(f, batch.x, has_aux=True)
            return value, (result, {})

        return trainer.descend(state, batch, loss)

    return trainer.method(update)


def irm(
    apply: Any,
    optimiser: optax.GradientTransformation,
    *,
    weight: Scheduled = 1.0,
    estimator: Estimator = "squared",
    restart_at: int | None = None,
    **options: Unpack[Options],
) -> Method:
    """Return invariant risk minimisation, which descends `objectives.irm_loss`.

    Its metrics also hold the mean `risk` and the `penalty`.

    Args:
        apply: The network.
        optimiser: Of its parameters.
        weight: Of the penalty: a number, or a schedule of the step's number.
        estimator: As in `objectives.irm_penalty`.
        restart_at: The step at which the optimiser's state starts anew. DomainBed does that where
            the weight jumps, since Adam's moments no longer fit the gradient.
        **options: Those of every method.
    """
    trainer = _Trainer(apply, optimiser, **options)

    def update(state: State, batch: _Batch) -> tuple[State, Metrics]:
        def loss(f: Model) -> tuple[Array, tuple[_Pass, Metrics]]:
            risk, penalty, result = objectives.irm_terms(
                f, batch.x, batch.y, estimator, has_aux=True, **trainer.loss_options(batch)
            )
            value = risk + value_at(weight, state.step) * penalty
            return value, (result, {"risk": trainer.shared(risk), "penalty": penalty})

        if restart_at is not None:
            fresh = optimiser.init(state.params)
            state = state._replace(
                opt_state=optax.tree.where(state.step == restart_at, fresh, state.opt_state)
            )
        return trainer.descend(state, batch, loss)

    return trainer.method(update)


def at(
    apply: Any,
    optimiser: optax.GradientTransformation,
    *,
    eps: Scheduled,
    alpha: Scheduled,
    steps: int = 10,
    norm: Norm = "l2",
    clip: Bounds | None = None,
    delta_shape: Shapes = None,
    **options: Unpack[Options],
) -> Method:
    """Return adversarial training, which descends `objectives.at_loss` with these keywords.

    `eps` and `alpha` may be schedules. The metrics also hold `delta_norm`, the mean size of the
    examples' δs.
    """
    check_norm(norm)
    check_lengths(eps=eps, alpha=alpha)
    trainer = _Trainer(apply, optimiser, **options)

    def update(state: State, batch: _Batch) -> tuple[State, Metrics]:
        targets = trainer.targets(batch)
        perturbed, deltas = objectives.attack(
            trainer.bind(state.params, state, batch),
            batch.x,
            targets,
            eps=value_at(eps, state.step),
            alpha=value_at(alpha, state.step),
            steps=steps,
            norm=norm,
            clip=clip,
            has_aux=True,
            delta_shape=delta_shape,
        )
        size = targets.layout.mean(ball_norm(deltas, norm, len(targets.layout.shape)))

        def loss(f: Model) -> tuple[Array, tuple[_Pass, Metrics]]:
            value, result = targets.mean_risk(f, perturbed, has_aux=True)
            return value, (result, {"delta_norm": size})

        return trainer.descend(state, batch, loss)

    return trainer.method(update)


def uat(
    apply: Any,
    optimiser: optax.GradientTransformation,
    *,
    eps: Scheduled,
    alpha: Scheduled | None = None,
    norm: Norm = "l2",
    order: Order = "joint",
    clip: Bounds | None = None,
    clamp: ArrayLike | None = None,
    ascent: optax.GradientTransformation | None = None,
    **options: Unpack[Options],
) -> Method:
    """Return universal adversarial training, which is `dat` with one δ for all domains.

    So `delta_shape` has no axis of domains, an `ascent` needs `batch_dims=0`, and there is no
    sequential order. The metric `penalty` is Eq 8.
    """
    if order == "sequential":
        raise ValueError("UAT has one δ for all domains, so it has no sequential order.")
    trainer = _Trainer(apply, optimiser, **options)
    return _Adversary(trainer, eps, alpha, norm, order, clip, clamp, ascent, batch_dims=0).method()


def dat(
    apply: Any,
    optimiser: optax.GradientTransformation,
    *,
    eps: Scheduled,
    alpha: Scheduled | None = None,
    norm: Norm = "l2",
    order: Order = "joint",
    clip: Bounds | None = None,
    clamp: ArrayLike | None = None,
    ascent: optax.GradientTransformation | None = None,
    **options: Unpack[Options],
) -> Method:
    """Return domain-wise adversarial training, which raises and lowers `objectives.dat_loss`.

    A step moves each δ_e to Π(δ_e + α·g/‖g‖), with g the loss's gradient in it, and gives the
    optimiser the gradient in the parameters. `init` needs `delta_shape=(domains, *input_shape)`,
    or a pytree of such shapes. The metrics also hold `delta_norm`, the size of each δ after the
    step, and `penalty`, which is Eq 10 at x + δ, from the ascent's own gradient.

    Args:
        apply: The network.
        optimiser: Of its parameters.
        eps: The radius of each δ's ball, in the units of `x`, or a schedule of it.
        alpha: The length of an ascent's step, or a schedule of it.
        norm: Of the ball: `"l2"` or `"linf"`.
        order: `"joint"` moves all the δs, and then the parameters once. `"sequential"`, the paper's
            Algorithm 1, does both for each domain in turn. `"simultaneous"` takes both gradients
            from one backward pass, so the parameters train on the δs of the step before.
        clip: `(low, high)`, the bounds of a perturbed input.
        clamp: The most that an example's loss counts in the ascent.
        ascent: In place of `alpha`, an Optax transformation that moves the δs, such as
            `optax.chain(optax.trace(0.9), perturbations.projected_ascent(eps, alpha))`.
        **options: Those of every method.

    >>> method = dat(lambda w, x: x @ w, optax.sgd(0.5), eps=0.5, alpha=1.0)
    >>> state = method.init(jax.random.key(0), jnp.eye(2), delta_shape=(3, 2))
    >>> state, metrics = jax.jit(method.step)(state, jnp.ones((3, 4, 2)), jnp.ones((3, 4), int))
    >>> int(state.step), metrics["delta_norm"].round(3).tolist()
    (1, [0.5, 0.5, 0.5])
    """
    trainer = _Trainer(apply, optimiser, **options)
    return _Adversary(trainer, eps, alpha, norm, order, clip, clamp, ascent, batch_dims=1).method()


def predict(apply: Any, state: State, x: PyTree) -> Any:
    """Return the trained network's outputs for `x`, which is `[n, ...]`.

    `apply` is the network that the method was given. It runs in evaluation: without δ or dropout,
    and with batch norm's running statistics.
    """
    network = as_network(apply, stateful=state.model_state is not None)
    return network.apply(state.params, state.model_state, None, x)[0]


class _Batch(NamedTuple):
    x: PyTree
    y: PyTree
    domains: Any
    weights: Any
    num_domains: int | None
    key: Array  # for dropout


class _Pass(NamedTuple):
    """What a forward pass gives beside the logits."""

    model_state: PyTree
    aux: Any


class _Trainer:
    """The part that all methods share: the network, its optimiser and the form of its batches."""

    def __init__(
        self,
        apply: Any,
        optimiser: optax.GradientTransformation,
        *,
        loss: ExampleLoss | None = None,
        num_domains: int | None = None,
        axis_name: Hashable | None = None,
        has_aux: bool = False,
        stateful: bool = False,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise TypeError(
                f"This method has no keyword {min(unknown)!r}. `init` takes delta_shape and "
                "model_state, and `step` takes domains and weights."
            )
        if not (hasattr(optimiser, "init") and hasattr(optimiser, "update")):
            raise TypeError("The optimiser must be one of Optax, such as optax.adam(1e-3).")
        self.network = as_network(apply, stateful, axis_name)
        self.optimiser = optax.with_extra_args_support(optimiser)
        self.loss, self.num_domains = loss, num_domains
        self.axis_name, self.has_aux = axis_name, has_aux

    def method(self, update: Callable[[State, _Batch], tuple[State, Metrics]]) -> Method:
        """Return the method whose step is `update`, and which has no δ in its state."""

        def step(
            state: State, x: PyTree, y: PyTree, *, domains: Any = None, weights: Any = None
        ) -> tuple[State, Metrics]:
            key = jax.random.fold_in(jax.random.wrap_key_data(state.key, impl=KEY_KIND), state.step)
            if self.axis_name is not None:
                key = jax.random.fold_in(key, jax.lax.axis_index(self.axis_name))
            state, metrics = update(state, _Batch(x, y, domains, weights, self.num_domains, key))
            return state._replace(step=state.step + 1), metrics

        return Method(self.init, step)

    def init(self, key: Array, params: Any, *, model_state: PyTree = None) -> State:
        # Copies, so that donating the state to a step deletes none of the caller's arrays.
        params, model_state = jax.tree.map(_copied, self.network.split(params, model_state))
        return State(
            params=params,
            opt_state=self.optimiser.init(params),
            deltas=None,
            step=jnp.zeros((), jnp.int32),
            model_state=model_state,
            ascent_state=None,
            key=jax.random.bits(key, (2,), jnp.uint32),
        )

    def layout(self, batch: _Batch) -> Layout:
        return lay_out(batch.y, batch.domains, batch.num_domains, batch.weights, self.axis_name)

    def loss_options(self, batch: _Batch) -> dict[str, Any]:
        return {
            "domains": batch.domains,
            "weights": batch.weights,
            "num_domains": batch.num_domains,
            "loss": self.loss,
            "axis_name": self.axis_name,
        }

    def targets(self, batch: _Batch) -> Targets:
        return Targets(batch.y, **self.loss_options(batch))

    def bind(self, params: PyTree, state: State, batch: _Batch) -> Model:
        """Return the network in training, as the `f` that a loss takes with `has_aux`."""

        def f(rows: PyTree) -> tuple[Any, _Pass]:
            outputs, model_state = self.network.apply(params, state.model_state, batch.key, rows)
            if self.has_aux and not isinstance(outputs, tuple):
                raise TypeError("With has_aux=True, the network must return (logits, aux).")
            logits, aux = outputs if self.has_aux else (outputs, None)
            return logits, _Pass(model_state, aux)

        return f

    def descend(
        self,
        state: State,
        batch: _Batch,
        loss: Callable[[Model], tuple[Array, tuple[_Pass, Metrics]]],
    ) -> tuple[State, Metrics]:
        """Take one step of the optimiser on `loss(f)`."""

        def of_params(params: PyTree) -> tuple[Array, tuple[_Pass, Metrics]]:
            return loss(self.bind(params, state, batch))

        (value, (result, metrics)), gradient = value_and_gradient(
            of_params, state.params, self.axis_name
        )
        after, usual = self.apply_gradient(state, of_params, value, gradient, result)
        return after, usual | metrics

    def apply_gradient(
        self,
        state: State,
        loss: Callable[[PyTree], tuple[Array, Any]],
        value: Array,
        gradient: PyTree,
        result: _Pass,
    ) -> tuple[State, Metrics]:
        """Return the state after the optimiser's update, and the metrics that every method has."""
        updates, opt_state = self.optimiser.update(
            gradient,
            state.opt_state,
            state.params,
            # Some optimisers read these, such as L-BFGS and `reduce_on_plateau`.
            value=value,
            grad=gradient,
            value_fn=lambda params: loss(params)[0],
        )
        after = state._replace(
            params=optax.apply_updates(state.params, updates),
            opt_state=opt_state,
            model_state=self.shared(result.model_state),
        )
        return after, {"loss": value, "aux": result.aux} if self.has_aux else {"loss": value}

    def shared(self, tree: PyTree) -> PyTree:
        """Average the floating arrays of `tree` over any replicas."""

        def mean(leaf: Array) -> Array:
            is_floating = jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
            return jax.lax.pmean(leaf, self.axis_name) if is_floating else leaf

        return tree if self.axis_name is None else jax.tree.map(mean, tree)


class _Adversary:
    """Training against δs that persist: DAT's with `batch_dims=1`, and UAT's with 0."""

    def __init__(
        self,
        trainer: _Trainer,
        eps: Scheduled,
        alpha: Scheduled | None,
        norm: Norm,
        order: Order,
        clip: Bounds | None,
        clamp: ArrayLike | None,
        ascent: optax.GradientTransformation | None,
        batch_dims: int,
    ) -> None:
        check_norm(norm)
        check_lengths(eps=eps, alpha=alpha)
        if order not in get_args(Order):
            raise ValueError(f"order must be one of {get_args(Order)}, not {order!r}")
        if (alpha is None) == (ascent is None):
            raise ValueError("Pass either alpha, the length of δ's step, or ascent, but not both.")
        if order == "simultaneous" and clamp is not None:
            raise ValueError(
                "The simultaneous order has one backward pass, so it cannot clamp the loss for the "
                "ascent alone. Leave out clamp, or choose another order."
            )
        self.trainer, self.eps, self.alpha, self.norm = trainer, eps, alpha, norm
        self.order, self.clip, self.clamp = order, clip, clamp
        self.ascent, self.batch_dims = ascent, batch_dims

    def method(self) -> Method:
        return self.trainer.method(self.update)._replace(init=self.init)

    def init(
        self, key: Array, params: Any, delta_shape: Shapes, *, model_state: PyTree = None
    ) -> State:
        if delta_shape is None:
            raise ValueError("init needs delta_shape, which for DAT is (domains, *input_shape).")
        if self.batch_dims and is_shape(delta_shape) and len(delta_shape) < 2:
            raise ValueError(f"delta_shape must be (domains, *input_shape), not {delta_shape}.")
        delta_key, key = jax.random.split(key)
        radius = value_at(self.eps, 0)
        deltas = init_deltas(delta_key, delta_shape, radius, self.norm, batch_dims=self.batch_dims)
        state = self.trainer.init(key, params, model_state=model_state)._replace(deltas=deltas)
        if self.ascent is None:
            return state
        if self.order == "sequential":  # each domain ascends alone, with a state of its own
            return state._replace(ascent_state=jax.vmap(self.ascent.init)(_apart(deltas)))
        return state._replace(ascent_state=self.ascent.init(deltas))

    def update(self, state: State, batch: _Batch) -> tuple[State, Metrics]:
        if self.batch_dims:
            count = len(jax.tree.leaves(state.deltas)[0])
            if batch.domains is not None and batch.num_domains is None:
                batch = batch._replace(num_domains=count)
            if (size := self.trainer.layout(batch).size) != count:
                raise ValueError(
                    f"The batch has {size} domains, but there are {count} δs. It must be "
                    "[domain, example, ...], or [row, ...] with domains=[row]."
                )
        take_step = self.in_turn if self.order == "sequential" else self.at_once
        state, metrics = take_step(state, batch)
        return state, metrics | {"delta_norm": ball_norm(state.deltas, self.norm, self.batch_dims)}

    def at_once(self, state: State, batch: _Batch) -> tuple[State, Metrics]:
        """Take one ascent and one descent, on all the domains of `batch`."""
        trainer = self.trainer
        objective = objectives.dat_loss if self.batch_dims else objectives.uat_loss
        options = trainer.loss_options(batch)

        def loss(params: PyTree, deltas: PyTree, clamp: ArrayLike | None) -> tuple[Array, _Pass]:
            f = trainer.bind(params, state, batch)
            return objective(
                f, batch.x, batch.y, deltas, clip=self.clip, clamp=clamp, has_aux=True, **options
            )

        move = functools.partial(self.move, state)
        if self.order == "simultaneous":
            outcome = orders.simultaneous(loss, move, state.params, state.deltas, trainer.axis_name)
        else:
            outcome = orders.joint(
                loss, move, state.params, state.deltas, self.clamp, trainer.axis_name
            )
        trained_on = state.deltas if self.order == "simultaneous" else outcome.deltas
        after, metrics = trainer.apply_gradient(
            state,
            lambda params: loss(params, trained_on, None),
            outcome.value,
            outcome.gradient,
            outcome.aux,
        )
        ascent_state, penalty = outcome.ascent
        after = after._replace(deltas=outcome.deltas, ascent_state=ascent_state)
        return after, metrics | {"penalty": penalty}

    def move(self, state: State, gradient: PyTree) -> tuple[PyTree, tuple[PyTree, Array]]:
        """Return the δs after an ascent, and beside them the ascent's state and the penalty."""
        eps, norm, batch_dims = value_at(self.eps, state.step), self.norm, self.batch_dims
        if self.ascent is None:
            alpha, ascent_state = value_at(self.alpha, state.step), None  # type: ignore[arg-type]
            deltas = ascent_step(
                state.deltas, gradient, eps=eps, alpha=alpha, norm=norm, batch_dims=batch_dims
            )
        else:
            updates, ascent_state = self.ascent.update(gradient, state.ascent_state, state.deltas)
            moved = optax.apply_updates(state.deltas, updates)
            deltas = project(moved, eps, norm, batch_dims=batch_dims)
        # The loss is a mean over domains, so a sum over their gradients is the mean of Eq 10.
        return deltas, (ascent_state, dual_norm(gradient, norm, batch_dims).sum())

    def in_turn(self, state: State, batch: _Batch) -> tuple[State, Metrics]:
        """Take an ascent and a descent on each domain in turn. An absent one changes nothing."""
        layout, deltas = self.trainer.layout(batch), _apart(state.deltas)
        present = layout.present()

        def turn(shared: State, index: Any) -> tuple[State, Any]:
            own_delta, own_ascent = member((deltas, state.ascent_state), index)
            before = shared._replace(deltas=own_delta, ascent_state=own_ascent)
            after, metrics = self.at_once(before, _one_domain(batch, layout, index))
            if present is not None:
                after = optax.tree.where(present[index], after, before)
            own = member(after.deltas, 0), after.ascent_state, metrics
            return after._replace(deltas=None, ascent_state=None), own

        shared = state._replace(deltas=None, ascent_state=None)
        after, (moved, ascent_state, metrics) = in_turn(turn, shared, layout.size)
        means = {name: average(metrics[name], present) for name in ("loss", "penalty")}
        return after._replace(deltas=moved, ascent_state=ascent_state), metrics | means


def _one_domain(batch: _Batch, layout: Layout, index: Any) -> _Batch:
    """Return a batch of one domain. A flat batch keeps the others' rows, as padding."""
    key = jax.random.fold_in(batch.key, index)
    if layout.domains is None:
        arrays = batch.x, batch.y, layout.weights
        arrays = meshes.gathered(arrays) if layout.is_split_by_domain else arrays
        x, y, weights = jax.tree.map(lambda leaf: jnp.asarray(leaf)[index][None], arrays)
        return _Batch(x, y, None, weights, 1, key)
    # A row of no domain is left in, so that it gives NaN as it does in the other orders.
    is_stray = (layout.domains < 0) | (layout.domains >= layout.size)
    weights = is_stray | (layout.domains == index)
    if layout.weights is not None:
        weights = jnp.where(leading(weights, layout.weights), layout.weights, 0)
    return _Batch(batch.x, batch.y, is_stray.astype(jnp.int32), weights, 1, key)


def _apart(deltas: PyTree) -> PyTree:
    """Return the δs as `[domain, 1, ...]`, so that each is the δs of a batch of one domain."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[:, None], deltas)


def _copied(leaf: Any) -> Array:
    return jnp.array(leaf, jnp.result_type(leaf))
