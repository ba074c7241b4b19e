import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import softmax

from datjax.data.splits import Split
from datjax.data.targets import Quantities
from datjax.training.loader import Loader
from tests.training.jobs import SPLITS, X, Y, job, train, untimed

TERMS = ("irm_penalty", "dat_penalty", "l_dot_x", "remainder")


def expected_terms(params, rows, targets=None):
    """Of the jobs' network with one hidden layer, with its Jacobian written out."""
    params = jax.tree.map(np.float64, params)
    (hidden,), head = params["featurizer"].values(), params["classifier"]
    x = X[rows].reshape(len(rows), -1) / 255
    before = x @ hidden["kernel"] + hidden["bias"]
    outputs = np.maximum(before, 0) @ head["kernel"] + head["bias"]
    jacobians = np.einsum("ih,nh,hc->nci", hidden["kernel"], before > 0, head["kernel"])
    if targets is None:
        errors = np.eye(2)[Y[rows]] - softmax(outputs, axis=1)
    else:
        errors = 2 * (targets[rows] - outputs) / outputs.shape[1]
    l_x = np.einsum("nc,nci->ni", errors, jacobians)
    remainder = outputs - np.einsum("nci,ni->nc", jacobians, x)
    return [
        (errors * outputs).sum(axis=1).mean() ** 2,
        np.linalg.norm(l_x.mean(axis=0)),
        (l_x * x).sum(axis=1).mean(),
        np.linalg.norm(remainder) / np.linalg.norm(outputs),
    ]


def recorded_terms(training, env):
    return [training.progress.records[-1][f"env{env}_in_{term}"] for term in TERMS]


@pytest.mark.parametrize(
    "where", [{}, pytest.param({"devices": 4, "stream": True}, marks=pytest.mark.slow)]
)
def test_each_training_domains_terms_follow_their_formulas(where):
    training = train(job("erm", watch_penalties=True, **where))  # 22 rows, in batches of 8
    for env in (0, 1):
        expected = expected_terms(training.carry.state.params, SPLITS[env].in_rows)
        assert recorded_terms(training, env) == pytest.approx(expected, rel=1e-3)
    assert all("env1_in_remainder" in record for record in training.progress.records)
    assert "env2_in_remainder" not in training.progress.records[-1]  # the test domain


@pytest.mark.slow
def test_a_regression_has_the_terms_of_its_squared_error():
    usual, targets = (
        job("erm", watch_penalties=True),
        np.float32(np.stack([Y, X[:, 0, 0, 0] / 99], 1)),
    )
    program = usual.program
    regression = dataclasses.replace(
        usual,
        program=dataclasses.replace(
            program, task=dataclasses.replace(program.task, regression=True)
        ),
        loader=Loader(usual.loader.examples._replace(y=targets), program.placement),
        target=Quantities(names=("a", "b"), mean=(0, 0), std=(1, 1), between=0),
        metric="mae",
    )
    training = train(regression)
    expected = expected_terms(training.carry.state.params, SPLITS[0].in_rows, targets)
    assert recorded_terms(training, 0) == pytest.approx(expected, rel=1e-3)


def test_only_the_scored_rows_count():
    few = {env: Split(split.in_rows[:3], split.out_rows) for env, split in SPLITS.items()}
    training = train(dataclasses.replace(job("erm", watch_penalties=True), splits=few))
    expected = expected_terms(training.carry.state.params, few[1].in_rows)
    assert recorded_terms(training, 1) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dat", "arm"])
def test_watching_changes_nothing_else(name):
    plain, watched = (
        untimed(train(job(name, normed=True, watch_penalties=watch))) for watch in (False, True)
    )
    for before, after in zip(plain, watched, strict=True):
        added = {key: after[key] for key in after.keys() - before.keys()}
        assert after == before | added
        assert len(added) == 2 * len(TERMS) and all(added.values())
