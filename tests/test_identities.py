import dataclasses
import functools
import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import typer
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from typer.testing import CliRunner

from datjax import Model, fit, identities, load, objectives
from datjax.cli.identities import identities as command
from datjax.identities import check, linearization_errors
from tests.references import reference
from tests.shipping import COLUMNS, SMALL, patients, untrained, untrained_frozen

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
    [
        pytest.param("relu_no_bias", None, marks=slow),
        ("relu_bias", "offset"),
        pytest.param("tanh_no_bias", "curvature", marks=slow),
    ],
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
@pytest.mark.parametrize(
    "activation",
    [nn.leaky_relu, jnp.abs, lambda z: jnp.maximum(z, z[:, ::-1])],
    ids=["leaky ReLU", "abs", "maxout"],
)
def test_the_statements_hold_for_any_positively_homogeneous_network(activation):
    result = check(lambda rows: activation(rows @ W) @ W[:3], X, Y)
    assert result.cause is None and not result.zero_biases
    assert "f(t·x) = t·f(x)" in str(result) and "Training" not in str(result)


@slow
def test_each_domains_terms_follow_their_formulas():
    bias, names = np.array([[1.0, 0.0, -2.0]]), np.repeat(["north", "east"], 6)
    result = check(lambda rows: rows @ W + bias, X.reshape(12, 4), Y.ravel(), names)
    for name, x, y in zip(("north", "east"), X, Y, strict=True):
        logits = x @ W + bias
        error = np.eye(3)[y] - softmax(logits, axis=1)
        expected = identities.DomainTerms(
            irm_penalty=(error * logits).sum(axis=1).mean() ** 2,
            dat_penalty=np.linalg.norm((error @ W.T).mean(axis=0)),
            l_dot_x=((error @ W.T) * x).sum(axis=1).mean(),
            e_dot_r=(error * bias).sum(axis=1).mean(),
            remainder=np.linalg.norm(bias) * 6**0.5 / np.linalg.norm(logits),
        )
        assert_allclose(*map(dataclasses.astuple, (result.by_domain[name], expected)))
        assert f"{name} {expected.irm_penalty:.3g}" in " ".join(str(result).split())


@slow
def test_the_identity_gives_no_bound_between_the_penalties():
    """Each example's L is σ(−1) times its label's sign, so the two cancel, and L·x is σ(−1)."""
    result = check(lambda rows: rows, np.array([[[1.0], [-1.0]]]), np.array([[1, 0]]))
    (terms,) = result.by_domain.values()
    assert result.cause is None
    assert (terms.dat_penalty, terms.irm_penalty) == pytest.approx((0, expit(-1) ** 2))
    assert "no bound" in (Path(__file__).parents[1] / "docs/identities.md").read_text("utf-8")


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
    for line in fits.values():
        assert_allclose(line.errors, expected, rtol=1e-8)
        assert line.slope == pytest.approx(2, abs=0.05)
        assert line.converged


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
    slopes = [line["slope"] for line in results["linearizations"].values() if line["converged"]]
    assert_allclose(slopes, [2, 2, 2], atol=0.1)


@slow
def test_a_trained_linear_model_has_the_residuals_of_its_formula():
    """f(x) = x·W + b, so J·x = x·W and the remainder is b. The domains differ in size."""
    frame = patients(classes=(10, 9))[:80]
    x = frame[["weight", "pain", "age"]]
    model = fit(x, frame.y, frame.site, "erm", depth=0, steps=5, eval_every=5, lr=0.1)
    found = check(model, x, frame.y, frame.site)

    head = {name: np.asarray(leaf, float) for name, leaf in model.params["classifier"].items()}
    sides = []
    for _, part in frame.groupby("site"):
        linear = np.asarray(model.prepare(part), float) @ head["kernel"]
        hot, logits = part.y.to_numpy()[:, None] == model.classes, linear + head["bias"]
        true, printed = hot - softmax(logits, axis=1), hot - softmax(linear, axis=1)
        irm = [(e * z).sum(axis=1).mean() ** 2 for e, z in [(true, logits), (printed, linear)]]
        dat = [np.linalg.norm(head["kernel"] @ e.mean(axis=0)) for e in (true, printed)]
        sides.append(irm + dat)
    irm, printed_irm, dat, printed_dat = np.transpose(sides)
    assert found.printed.irm == pytest.approx(residual(irm, printed_irm, irm), rel=1e-8)
    assert found.printed.dat == pytest.approx(residual(dat, printed_dat, dat), rel=1e-8)
    assert found.cause == "offset" and worst(found.corrected) < 1e-10
    assert "do not hold as printed" in str(found) and "corrected identities hold" in str(found)
    with pytest.raises(ValueError, match="y holds 11"):
        check(model, x, frame.y + 1)
    with pytest.raises(ValueError, match="y 3 and"):
        check(model, x, frame.y[:3])


def test_a_corrected_identity_that_fails_is_not_said_to_hold():
    failing = identities.Residuals(1e-3, 0, 0)
    said = str(identities.Check(failing, failing, 0.5, 1e-16, "offset"))
    assert "not confirmed" in said and "identities hold" not in said


@slow
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        pytest.param(lambda: untrained("mnist-cnn"), "curvature", id="group norm"),
        pytest.param(lambda: untrained("resnet18"), "offset", id="resnet"),
        pytest.param(lambda: untrained_frozen("dinov2-small", 384), "curvature", id="frozen"),
        pytest.param(lambda: untrained("mlp", "mtl", width=8), "mixing", id="mtl"),
        pytest.param(lambda: untrained("mlp", "arm", width=8), "mixing", id="arm"),
        pytest.param(lambda: untrained("mlp", "ensemble-uat", width=8), "curvature", id="vote"),
    ],
)
def test_the_corrected_identities_hold_for_each_network(make, cause):
    model, y = Model(make()), ["cat", "owl", "owl", "cat"]
    images = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    found = check(model, images, y, domains=[0, 0, 1, 1])
    assert (found.cause, worst(found.corrected) < 1e-10, found.rounding < 1e-13) == (cause, 1, 1)

    with jax.enable_x64():  # J·x is the slope of f(t·x) at t = 1
        params = jax.tree.map(lambda leaf: np.asarray(leaf, float), model.params)
        domains = np.asarray(model.prepare(images), float).reshape(2, 2, 16, 16, 3)
        below, at, above = (
            np.array([model.apply(params, t * x) for x in domains]) for t in (1 - 1e-7, 1, 1 + 1e-7)
        )
    remainder = np.linalg.norm(at - (above - below) / 2e-7) / np.linalg.norm(at)
    assert found.remainder == pytest.approx(remainder, rel=1e-5)


@slow
def test_a_resnet_without_shifts_satisfies_the_statements_as_printed():
    saved = untrained("resnet18")
    for name, array in saved.arrays.items():
        array *= not name.endswith(("/bias", "/mean"))
    flat = np.full((2, 16, 16, 3), [[[[30]]], [[[200]]]], np.uint8)  # the max pool meets ties
    assert check(Model(saved), flat, ["cat", "owl"]).cause is None


@slow
def test_the_command_checks_a_studys_model_on_its_data_or_on_inputs(datjax, tmp_path):
    table, study = tmp_path / "data.csv", tmp_path / "study"
    frame = patients()
    frame.to_csv(table, index=False)
    datjax("run", "--data", table, *COLUMNS, *SMALL, "--test-domain", "c", "--out", study)
    command = "identities", "--model", study, "--algorithm", "dat"

    found = json.loads(datjax(*command, "--format", "json").out)
    assert (found["examples"], found["labels"]) == ({"a": 40, "b": 40}, "true")
    assert found["cause"] == "offset" and max(found["corrected"].values()) < 1e-10
    assert list(found["by_domain"]) == ["a", "b"]
    assert "corrected identities hold" in datjax(*command, "--examples", 5).out

    model = load(study, algorithm="dat")
    model.save(tmp_path / "moved")
    moved = "identities", "--model", tmp_path / "moved"
    given = json.loads(datjax(*moved, table, "--examples", 150, "--format", "json").out)
    expected = check(model, frame, model.predict(frame))
    assert given["printed"] == pytest.approx(dataclasses.asdict(expected.printed))

    assert "Name inputs" in datjax(*moved, status=2).err
    assert "--model DIR" in datjax("identities", table, status=2).err
    assert "--algorithm erm | dat" in datjax(*command[:3], status=2).err
    frame[1:].to_csv(table, index=False)
    assert "Name inputs" in datjax(*command, status=2).err
