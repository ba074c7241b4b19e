"""How large a run's training step is, found by tracing its network. Nothing is compiled."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from datjax.study.execution.workspace import Workspace
from datjax.study.store.spec import Run
from datjax.training.networks import variable_shapes

COPIES = 8  # of the parameters: Adam's moments, gradients, the average, the best and a checkpoint
PRODUCTS_PER_ACTIVATION = 100  # roughly, in a convolutional network or a transformer


class NetworkSize(NamedTuple):
    """The size of the part of a network that is trained."""

    parameters: int
    activations: int  # numbers that the forward pass makes for one example
    is_dense: bool  # it takes each example as one vector, and so uses each weight once

    @property
    def work(self) -> int:
        """Return about how many multiplications the forward pass takes for one example."""
        return self.parameters if self.is_dense else PRODUCTS_PER_ACTIVATION * self.activations


class StepSize(NamedTuple):
    """The size of one training step."""

    network: NetworkSize
    rows: int  # of all the step's domains together

    @property
    def bytes(self) -> int:
        """Return an upper estimate of the memory that the step passes through."""
        return 4 * (COPIES * self.network.parameters + self.network.activations * self.rows)

    @property
    def work(self) -> int:
        """Return about how many multiplications and additions it takes, forward and backward."""
        return 6 * self.network.work * self.rows


class Sizes:
    """The settings and the step size of any run. Each network is traced only once."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._values: dict[Hashable, dict[str, Any]] = {}
        self._keys: dict[Hashable, Hashable] = {}
        self._networks: dict[Hashable, NetworkSize] = {}

    def values(self, run: Run) -> dict[str, Any]:
        """Return the run's settings, most of which its draw's other test domains share."""
        draw = run.draw_key
        if draw not in self._values:
            self._values[draw] = self.workspace.spec.values(run)
        return self._values[draw] | self.workspace.spec.sized_values(run)

    def network_key(self, run: Run) -> Hashable:
        """Return a key that is the same for runs whose networks have the same shapes."""
        draw = run.draw_key
        if draw not in self._keys:
            settings = self.workspace.resolve(run).other_values
            shaping = (
                (name, value)
                for name, value in sorted(settings.items())
                if not isinstance(value, float) and name not in ("steps", "eval_every", "run_seed")
            )
            self._keys[draw] = run.dataset, *shaping
        return self._keys[draw]

    def step(self, run: Run) -> StepSize:
        """Return the size of one of the run's steps."""
        if (key := self.network_key(run)) not in self._networks:
            self._networks[key] = _traced(self.workspace, run)
        values = self.values(run)
        domains = len(run.train_envs(self.workspace.spec.datasets[run.dataset]))
        domains = min(domains, values.get("domains_per_step") or domains)
        return StepSize(self._networks[key], values["batch_size"] * domains)


def _traced(workspace: Workspace, run: Run) -> NetworkSize:
    """Count the parameters of the run's network, and the arrays of its forward pass."""
    task = workspace.model_spec(run).task_without_features()
    variables = variable_shapes(task.featurizer, task.input_shape)
    example = jax.ShapeDtypeStruct((1, *task.input_shape), "float32")
    forward = jax.make_jaxpr(lambda weights, x: task.featurizer.apply(weights, x, train=False))
    equations = forward(variables, example).eqns
    shapes = [getattr(out.aval, "shape", ()) for equation in equations for out in equation.outvars]
    # Arrays without the example's axis are the parameters', in another form.
    activations = [shape for shape in shapes if shape[:1] == (1,)]
    inputs = math.prod(task.input_shape)
    return NetworkSize(
        # A linear model's featurizer has none, and its classifier has some for each input.
        parameters=sum(leaf.size for leaf in jax.tree.leaves(variables)) or inputs,
        activations=sum(map(math.prod, activations)),
        is_dense=all(len(shape) <= 2 or math.prod(shape) <= inputs for shape in activations),
    )
