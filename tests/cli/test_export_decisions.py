"""Thresholds, sets and intervals, inside both kinds of export."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime import InferenceSession

from datjax import Model, UserError
from datjax.data.decisions import Band, ClassSets, Decisions, Intervals, Threshold
from datjax.data.kinds.arrays import ArrayPreprocessing
from datjax.data.targets import Quantities
from datjax.inference import exporting
from datjax.inference.onnx import exporting as to_onnx
from tests.cli.test_export_onnx import model_of

FORM = ArrayPreprocessing(raw_shape=(4,), mean=(0,) * 4, std=(1,) * 4)
X = np.random.default_rng(0).normal(0, 2, (200, 4)).astype(np.float32)


def from_onnx(saved):
    session = InferenceSession(to_onnx.exported(saved))
    names = [output.name for output in session.get_outputs()]
    about = json.loads(session.get_modelmeta().custom_metadata_map["decisions"])
    return dict(zip(names, session.run(None, {"x": X}), strict=True)), about


def from_artefact(saved):
    artefact, description = exporting.exported(saved)
    outputs, about = jax.export.deserialize(bytearray(artefact)).call(X), json.loads(description)
    if "label" in outputs:
        outputs["label"] = np.array(about["classes"])[outputs["label"]]
    return outputs, about["decisions"]


def logit(probability):
    return float(np.log(probability / (1 - probability)))


def with_threshold(saved, log_odds, sets=None):
    threshold = Threshold(positive=0, log_odds=log_odds, goal="sensitivity", level=0.9)
    return saved.with_spec(decisions=Decisions(threshold=threshold, sets=sets))


@pytest.fixture(scope="module")
def two_classes():
    return model_of(FORM, classes=("died", "well"), temperature=0.5)


@pytest.mark.parametrize("serve", [from_onnx, from_artefact])
def test_the_label_follows_the_threshold_and_the_set_its_limit(serve, two_classes):
    probabilities = Model(two_classes).predict_proba(X)
    cut, least = np.quantile(probabilities[:, 0], [0.1, 0.6])
    sets = ClassSets(coverage=0.8, log_odds=logit(least))
    outputs, about = serve(with_threshold(two_classes, logit(cut), sets))

    assert sorted(outputs) == ["label", "probabilities", "set"]
    assert_allclose(outputs["probabilities"], probabilities, atol=1e-6)
    assert_array_equal(outputs["label"], np.where(probabilities[:, 0] >= cut, "died", "well"))
    assert_array_equal(outputs["set"], probabilities >= least)
    assert about == {
        "threshold": pytest.approx(cut),
        "positive": "died",
        "sensitivity": 0.9,
        "coverage": 0.8,
    }


@pytest.mark.parametrize("serve", [from_onnx, from_artefact])
def test_intervals_are_in_the_users_units(serve):
    targets = Quantities(names=("cost", "days"), mean=(1000, 5), std=(30, 2), between=0)
    plain = model_of(FORM, classes=(), quantities=targets)
    predicted = Model(plain).predict(X)
    standardised = (predicted[:, 0] - 1000) / 30
    knots = np.quantile(standardised, [0.2, 0.5, 0.8]).tolist()
    bands = (
        Band(knots=knots, below=(0.1, 0.5, 0.2), above=(1, 2, 4)),
        Band(knots=(0,), below=(1,), above=(3,)),
    )
    decisions = Decisions(intervals=Intervals(coverage=0.9, bands=bands))
    outputs, about = serve(plain.with_spec(decisions=decisions))

    below = np.column_stack([30 * np.interp(standardised, knots, [0.1, 0.5, 0.2]), [2] * len(X)])
    above = np.column_stack([30 * np.interp(standardised, knots, [1, 2, 4]), [6] * len(X)])
    expected = {"predictions": predicted, "low": predicted - below, "high": predicted + above}
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        assert_allclose(outputs[name], values, atol=1e-3)
    assert about == {"coverage": 0.9}


def test_a_file_with_another_threshold_is_refused_unless_rows_only_lie_at_the_limit(two_classes):
    constant = {name: np.zeros_like(array) for name, array in two_classes.arrays.items()}
    saved = dataclasses.replace(two_classes, arrays=constant, labels=[True, False])
    content = to_onnx.serialized(with_threshold(saved, 0))
    assert to_onnx.checked_difference(with_threshold(saved, 1e-6), content) == 0
    with pytest.raises(UserError, match="differ from the model's"):
        to_onnx.checked_difference(with_threshold(saved, 0.01), content)
