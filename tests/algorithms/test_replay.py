"""The step that training uses, against float64 trajectories from PyTorch."""

import functools

import chex
import jax
import numpy as np
import pytest

from datjax.algorithms import ALGORITHMS, Batch, Task, record_name
from datjax.algorithms.record import take_step
from datjax.models.mlp import MLP
from datjax.support.settings import declared, fill
from tests.algorithms.toy import KEY
from tests.references import REFERENCE, reference
from tests.uncompiled import op_by_op

CASES = sorted(path.stem for path in (REFERENCE / "steps").glob("*.json"))
QUICK = ("at_", "uat_", "dat_joint", "irm", "vrex", "groupdro")
BY_RECORD_NAME = {record_name(name): algorithm for name, algorithm in ALGORITHMS.items()}

# Our `loss` is always what is minimised. Where the reference logs under another name: ours.
LOG_NAMES = {
    **{name: {"loss": "nll"} for name in ("CORAL", "MMD", "SD")},
    **{name: {"gen_loss": "loss"} for name in ("DANN", "CDANN")},
    "SagNet": {"loss_c": "loss"},
}

assert_close = functools.partial(chex.assert_trees_all_close, atol=1e-6, rtol=0)
traced_step = op_by_op(take_step, static=2)
traced_init = op_by_op(lambda init, task, hp: init(task, hp, KEY), static=2)


def arrays(tree):
    if isinstance(tree, dict):
        return {name: arrays(value) for name, value in tree.items()}
    return [arrays(entry) for entry in tree] if isinstance(tree[0], dict) else np.array(tree)


def numbered(prefix, layers):
    return {f"{prefix}{index}": layer for index, layer in enumerate(layers)}


def as_params(stored):
    params = arrays(stored)
    for name in {"featurizer", "discriminator"} & set(params):
        params[name] = numbered("layer", params[name])
    if "context_convs" in params:
        convs, norms = params.pop("context_convs"), params.pop("context_norms")
        params["context"] = numbered("conv", convs) | numbered("norm", norms)
    return params


def assert_state(state, stored):
    for name, expected in arrays(stored).items():
        match name:
            case "delta" | "embeddings":
                assert_close(state.extra, expected)
            case "q":
                assert_close(np.exp(state.extra), expected)
            case "variance_ema":
                assert_close(state.extra[:, :-1], expected["kernel"])
                assert_close(state.extra[:, -1], expected["bias"])
            case _:
                assert name == "context_norms"
                assert_close(state.stats["context"], numbered("norm", expected))


def set_up(case):
    algorithm, sizes, values = BY_RECORD_NAME[case["algorithm"]], case["sizes"], case["hparams"]
    clip, clamp = values.pop("clip", None), values.get("loss_clamp")
    assert set(values) <= set(declared(algorithm.hparams))
    values |= {
        "batch_size": sizes["rows_per_domain"],
        "loss_clamp": clamp and clamp[1],
        "mlp_width": sizes["width"],
    }
    task = Task(
        MLP(sizes["width"], sizes["depth"], final_relu=False),
        tuple(sizes["input_shape"]),
        sizes["classes"],
        sizes["domains"],
        bounds=clip and ((clip[0],), (clip[1],)),
    )
    hp = fill(algorithm.hparams, values)

    state = jax.tree.map(
        lambda leaf: np.asarray(leaf, float if leaf.dtype == np.float32 else leaf.dtype),
        traced_init(algorithm.init, task, hp),
    )
    params = as_params(case["initial_params"])
    chex.assert_trees_all_equal_shapes(params, state.params)
    extra = arrays(case["initial_state"]).get("delta", state.extra)
    return algorithm, task, hp, state.replace(params=params, extra=extra)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n.startswith(QUICK) else pytest.mark.slow) for n in CASES]
)
def test_trajectory(name, x64):
    case = reference(f"steps/{name}.json")
    algorithm, task, hp, state = set_up(case)
    for step in case["steps"]:
        batch = Batch(np.array(step["x"]), np.array(step["y"]), KEY)
        draws = arrays(step["draws"]) if "draws" in step else ()
        state, metrics = traced_step(algorithm, task, hp, state, batch, draws)

        step["log"].pop("domain_losses", None)  # `loss` is their mean
        for logged, expected in step["log"].items():
            assert_close(
                metrics[LOG_NAMES.get(case["algorithm"], {}).get(logged, logged)], expected
            )
        if case["algorithm"] != "AT":  # whose δ does not outlive its step
            assert_state(state, step.get("state", {}))

    assert_close(state.params, as_params(case["final_params"]))
    assert_state(state, case["final_state"])
    probe = arrays(case["probe"])
    predict = op_by_op(algorithm.predict, static=1)
    logits = predict(task, hp, state.params, state.stats, probe["x"])
    assert_close(logits, probe["logits"])
