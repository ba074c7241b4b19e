"""A saved model opened up: its parameters, and pure functions of its prepared inputs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from datjax.errors import UserError
from datjax.inference.saved import SavedModel
from datjax.training.step import Weights


class Network:
    """Keeps its compiled functions, so that a loop compiles once for each shape."""

    def __init__(self, model: SavedModel) -> None:
        self._model, self._form = model, model.spec.preprocessing
        self._apply = jax.jit(lambda *given: model.spec.target.decode(model.apply(*given)))
        self.features = jax.jit(self._features)

    @property
    def classes(self) -> np.ndarray:
        """Their numbers."""
        self._model.spec.require_classes("Proposition 1")
        return np.arange(len(self._model.spec.classes))

    @property
    def params(self) -> dict[str, Any]:
        """The model's own arrays, not copies."""
        variables = self._model.variables
        frozen = {"backbone": variables["backbone"]["params"]} if "backbone" in variables else {}
        return {**variables["params"], **frozen}

    def prepare(self, raw: np.ndarray) -> Array:
        return jax.device_put(self._form.apply(raw, np))

    def apply(self, params: dict[str, Any], inputs: ArrayLike) -> Array:
        self._check(params, inputs)
        variables, trained = dict(self._model.variables), dict(params)
        if "backbone" in variables:
            variables["backbone"] = variables["backbone"] | {"params": trained.pop("backbone")}
        return self._apply(variables | {"params": trained}, inputs)

    def _check(self, params: Any, inputs: Any) -> None:
        shape = self._form.input_shape
        is_array = isinstance(inputs, Array | np.ndarray)
        if not (is_array and jnp.issubdtype(inputs.dtype, jnp.floating)):
            raise UserError(
                "apply takes an array of floats, as in apply(params, model.prepare(x))."
            )
        if inputs.shape[1:] != shape:
            raise UserError(
                f"apply takes a batch of shape (n, {', '.join(map(str, shape))}), as prepare gives "
                f"it, not {inputs.shape}. For one example, pass row[None]."
            )
        if not hasattr(params, "keys") or set(params.keys()) != set(self.params):
            keys = ", ".join(self.params)
            raise UserError(f"apply takes a tree like model.params, with the keys {keys}.")

    def _features(self, variables: dict[str, Any], raw: Any) -> Array:
        model, trained = self._model, self._model.trained
        given = model.spec.hparams(), Weights(variables["params"], variables["stats"])
        rows = trained.up_to_cut(*given, model.trained_inputs(variables, self._form.apply(raw)))
        rows = model.adaptation.move(rows) if model.adaptation else rows
        found = rows if trained.on_features else trained.features(*given, rows)
        return found.reshape(raw.shape[0], -1)
