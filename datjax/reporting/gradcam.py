"""Grad-CAM (Selvaraju et al., 2017): where in an image a model finds evidence for a class."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from datjax.errors import UserError
from datjax.inference.saved import SavedModel
from datjax.models.layers import GlobalPool
from datjax.models.transformer import Attention


class Explanation(NamedTuple):
    """One image's map for one class."""

    heat: np.ndarray  # [height, width], on the grid of the feature maps
    label: int  # the class that it is about
    probabilities: np.ndarray


def grad_cam(maps: Array, gradient: Array) -> Array:
    """Return ReLU(Σ_k α_k A_k) for maps A, `[height, width, k]`, and the logit's gradient α.

    Grad-CAM averages α over positions. Before a global mean it is the same at all of them. Before
    attention it is not, and its average would light up patches that the model ignores, so each
    keeps its own (HiResCAM; Draelos and Carin, 2020).
    """
    return jax.nn.relu((maps * gradient).sum(axis=-1))


def explainer(model: SavedModel) -> Callable[[np.ndarray, int | None], Explanation]:
    """Return a function that explains one raw image, for a class or else the predicted one."""
    model.spec.require_classes("Grad-CAM")
    form = model.spec.preprocessing

    def tapped(variables: Any, image: Any, offset: Any = 0.0) -> tuple[Array, list[Array]]:
        """Return the logits with `offset` added to the last feature maps, and those maps."""
        maps = []

        def tap(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            module = context.module
            # Only the class token leaves a ViT's last block: patches last matter in its attention.
            last = isinstance(module, GlobalPool) or (
                isinstance(module, Attention) and module.is_last
            )
            if last and context.method_name == "__call__" and not module.is_initializing():
                maps.append(args[0])
                return call(args[0] + offset, *args[1:])
            return call(*args, **kwargs)

        with nn.intercept_methods(tap):
            return model.logits(variables, image[None])[0], maps

    def on_grid(maps: Array) -> Array:
        if maps.ndim == 4:
            return maps[0]
        patch = model.spec.network.build(model.spec.settings).shape.patch
        return maps[0, 1:].reshape(*(side // patch for side in form.raw_shape[:2]), -1)

    image = jax.ShapeDtypeStruct(form.raw_shape, form.raw_dtype)
    _, shapes = jax.eval_shape(tapped, model.variables, image)
    if form.kind != "images" or len(shapes) != 1:
        raise UserError(
            "Grad-CAM needs one network with feature maps of an image (a ResNet, a ConvNeXt, "
            f"a ViT or mnist-cnn), and the model of {model.origin['method']} has "
            f"{len(shapes) or 'none'}. Choose another with --algorithm, or pass --deltas alone."
        )

    @jax.jit
    def compute(variables: Any, image: Array, label: Array) -> tuple[Array, Array, Array]:
        def logit(offset: Array) -> tuple[Array, tuple[Array, Array, Array]]:
            logits, (maps,) = tapped(variables, image, offset)
            chosen = jnp.where(label < 0, logits.argmax(), label)
            return logits[chosen], (maps, chosen, jax.nn.softmax(logits))

        gradient, (maps, chosen, shares) = jax.grad(logit, has_aux=True)(jnp.zeros_like(shapes[0]))
        return grad_cam(on_grid(maps), on_grid(gradient)), chosen, shares

    def explain(image: np.ndarray, label: int | None) -> Explanation:
        heat, explained, shares = compute(model.variables, image, -1 if label is None else label)
        return Explanation(np.asarray(heat), int(explained), np.asarray(shares))

    return explain
