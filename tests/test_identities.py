import dataclasses
import functools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import typer
from numpy.testing import assert_allclose
from scipy.special import expit
from typer.testing import CliRunner

from datjax import identities, objectives
from datjax.cli.identities import identities as command
from datjax.identities import check, linearization_errors
from tests.references import reference

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(2, 6, 4)), rng.integers(2, size=(2, 6))
W = rng.normal(size=(4, 3))
slow = pytest.mark.slow


def worst(residuals):
    return max(dataclasses.astuple(residuals))


def residual(left, right, penalty):
    return np.abs(np.subtract(left, right)).sum() / np.sum(penalty)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("relu_no_bias", None), ("relu_bias", "offset"), ("tanh_no_bias", "curvature")],
)
def test_the_printed_residuals_are_pytorchs_and_the_corrected_ones_vanish(name, cause):
    case = reference("penalties.json")
    net = case["nets"][name]

    def f(rows):
        for layer in net["layers"]:
            output = rows @ np.array(layer["kernel"]) + np.array([layer.get("bias", [0.0])])
            rows = getattr(nn, net["activation"])(output)
        return output

    found = check(f, np.array(case["x"]), np.array(case["y"]))
    irm, dat, remark = net["penalty_irm"], net["penalty_dat"], net["remark_1"]
    expected = [
        residual(irm, net["proposition_1"]["irm_rhs"], irm),
        residual(dat, net["proposition_1"]["dat_rhs"], dat),
        residual(remark["lhs"], remark["rhs"], remark["rhs"]),
    ]
    assert_allclose(dataclasses.astuple(found.printed), expected, atol=1e-8)
    assert worst(found.corrected) < 1e-12
    assert found.cause == cause
    assert (f"Cause ({cause})" if cause else "hold as printed") in str(found)


@slow
def test_a_wrong_penalty_would_show(monkeypatch):
    penalty = objectives.irm_penalty
    monkeypatch.setattr(objectives, "irm_penalty", lambda *args: 2 * penalty(*args))
    assert check(lambda rows: rows @ W, X, Y).corrected.irm == pytest.approx(0.5)


@slow
def test_live_batch_norm_is_named_as_mixing():
    assert check(lambda rows: (rows - rows.mean(0)) @ W + 1, X, Y).cause == "mixing"


@slow
def test_a_float32_convolution_is_accepted_and_its_rounding_named():
    kernel = np.float32(W.reshape(3, 4, 1))

    def f(rows):
        return nn.relu(jax.lax.conv(rows[..., None], kernel, (1,), "VALID"))[..., 0]

    found = check(f, X, Y)
    assert found.cause == "low precision"
    assert 1e-9 < found.rounding < 1e-6
    assert worst(found.printed) < 1e-5
    assert "less than float64" in str(found)
    assert jnp.zeros(1).dtype == np.float32  # the caller's precision is as it was


@slow
@pytest.mark.parametrize(("x", "y", "message"), [(X, Y + 2, "no class"), (X * np.nan, Y, "finite")])
def test_bad_data_is_named(x, y, message):
    with pytest.raises(ValueError, match=message):
        check(lambda rows: rows @ W, x, y)


@slow
def test_the_linearisation_errors_of_a_logistic_model_follow_their_formula():
    """With one label, every δ is −ε·w/‖w‖, and each margin falls by ε‖w‖."""
    w, eps = W[:, 0], np.array([0.1, 0.01])
    margins, fall = (X @ w).reshape(-1, 1), eps * np.linalg.norm(w)
    linearised = np.logaddexp(0, -margins) + fall * expit(-margins)
    expected = (np.logaddexp(0, fall - margins) - linearised).mean(axis=0)
    fits = linearization_errors(lambda rows: rows @ w, X, np.ones_like(Y), eps)
    assert list(fits) == ["at", "uat", "dat"]
    for fit in fits.values():
        assert_allclose(fit.errors, expected, rtol=1e-8)
        assert fit.slope == pytest.approx(2, abs=0.05)
        assert fit.converged


@pytest.mark.parametrize("eps", [[0.1], [0.1, 0.1], [0.1, 0]])
def test_a_slope_needs_two_positive_radii(eps):
    with pytest.raises(ValueError, match="two or more"):
        linearization_errors(lambda rows: rows, X, Y, eps)


@slow
def test_the_command_shows_where_the_paper_holds(monkeypatch):
    monkeypatch.setattr(identities, "demonstration", functools.cache(identities.demonstration))
    app = typer.Typer()
    app.command()(command)
    results = json.loads(CliRunner().invoke(app, ["--format", "JSON"]).stdout)
    table = CliRunner().invoke(app).stdout

    causes = {"ReLU": None, "ReLU + biases": "offset", "tanh": "curvature"}
    assert [found["logits"] for found in results["checks"]] == [1, 1, 1, 5, 5, 5]
    for found in results["checks"]:
        assert found["cause"] == causes[found["network"]]
        assert max(found["corrected"].values()) < 1e-12
        for value in found["printed"].values():
            assert value > 0.01 if found["cause"] else value < 1e-12
            assert f"{value:.1e}" in table
    assert table.count("holds") == table.count("fails: offset") == 2
    slopes = [fit["slope"] for fit in results["linearizations"].values() if fit["converged"]]
    assert_allclose(slopes, [2, 2, 2], atol=0.1)
