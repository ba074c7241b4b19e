import numpy as np
import pytest

from datjax.data.domains import IMAGENET
from datjax.data.kinds.arrays import ArrayPreprocessing
from datjax.errors import UserError
from datjax.reporting.gradcam import explainer, grad_cam
from tests.shipping import SQUARED_MEANS, untrained


def photo(size):
    raw = np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)
    return raw, ((raw / 255 - IMAGENET.mean) / IMAGENET.std).astype(np.float32)


def test_the_formula_on_two_small_maps():
    maps = np.stack([[[1.0, 2], [3, 4]], [[4.0, 1], [0, 9]]], axis=-1)
    gradient = np.broadcast_to([2.0, -1], maps.shape)
    np.testing.assert_array_equal(grad_cam(maps, gradient), [[0, 3], [6, 0]])
    top_row_only = gradient * [[[1]], [[0]]]
    np.testing.assert_array_equal(grad_cam(maps, top_row_only), [[0, 3], [0, 0]])


def test_a_model_whose_gradient_is_known():
    """With the pixels as maps, logit c is Σ_k W_kc mean(A_k)², so α_k = 2 W_kc mean(A_k) / 16."""
    model, (raw, maps) = untrained(SQUARED_MEANS, size=4), photo(4)
    kernel, bias = (model.arrays[f"params/classifier/{name}"] for name in ("kernel", "bias"))
    means, explain = maps.mean(axis=(0, 1)), explainer(model)
    for label in range(3):
        expected = np.maximum(maps @ (2 * kernel[:, label] * means / 16), 0)
        assert expected.max() > 1e-3
        np.testing.assert_allclose(explain(raw, label).heat, expected, atol=1e-6)
    assert explain(raw, None).label == np.argmax(means**2 @ kernel + bias)


def test_a_frozen_models_gradient_passes_its_scaling_and_head():
    """With a linear head on features (mean(A_k)² − m_k) / s_k, α_k gains the factor 1 / s_k."""
    scaling = ArrayPreprocessing(raw_shape=(3,), mean=(0.1, 0.2, 0.3), std=(0.5, 2, 4))
    model, (raw, maps) = (
        untrained(SQUARED_MEANS, size=4, feature_scaling=scaling, depth=0),
        photo(4),
    )
    weights = model.arrays["params/classifier/kernel"][:, 1] / scaling.std
    expected = np.maximum(maps @ (2 * weights * maps.mean(axis=(0, 1)) / 16), 0)
    assert expected.max() > 1e-3
    np.testing.assert_allclose(explainer(model)(raw, 1).heat, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "size", "last"),
    [("mnist-cnn", 8, "norm3"), pytest.param("resnet18", 64, "layer4.1", marks=pytest.mark.slow)],
)
def test_behind_a_linear_head_it_is_the_class_activation_map(name, size, last):
    model, (raw, x) = untrained(name, size=size), photo(size)
    params, stats = (model.variables[part].get("featurizer", {}) for part in ("params", "stats"))
    _, seen = model.spec.task().featurizer.apply(
        {"params": params, "batch_stats": stats}, x[None], False, capture_intermediates=True
    )
    maps = np.asarray(seen["intermediates"][last]["__call__"][0][0])
    found = explainer(model)(raw, None)
    expected = np.maximum(maps @ model.arrays["params/classifier/kernel"][:, found.label], 0)
    assert expected.max() > 0.01
    np.testing.assert_allclose(found.heat * expected.size, expected, atol=1e-4)


@pytest.mark.slow
def test_dinov2_has_a_value_for_each_patch():
    found = explainer(untrained("dinov2-small", size=44))(photo(44)[0], None)
    assert found.heat.shape == (3, 3)
    assert np.ptp(found.heat) > 0


@pytest.mark.parametrize(
    ("name", "algorithm", "has"), [("mlp", "erm", "none"), ("mnist-cnn", "ensemble-uat", "2")]
)
def test_a_model_without_one_set_of_maps_is_refused(name, algorithm, has):
    with pytest.raises(UserError, match=f"model of {algorithm} has {has}"):
        explainer(untrained(name, algorithm, size=8))
