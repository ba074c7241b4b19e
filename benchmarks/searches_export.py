"""Writes a finished study's inputs, splits and settings for searches_torch.py: STUDY FOLDER."""

import json
import sys
from pathlib import Path

import numpy as np

from datjax.study.execution.workspace import Workspace
from datjax.study.options import Machine
from datjax.study.store.records import Result, read_study

# What the peer can do. With any other value it would be timed on other work than ours.
SUPPORTED = {
    "model": ["mlp"],
    "relative_eps": [False],
    "order": ["joint"],
    "norm": ["l2"],
    "average": ["none", "ema"],
    "augment": ["none"],
    "balance": ["none"],
    "dropout": [0],
    "loss_clamp": [None],
    "eval_limit": [None],
    "metric": ["accuracy"],
    "rule": ["training-domain"],
}


def table(workspace: Workspace, result: Result) -> dict[str, np.ndarray]:
    """The network's inputs, flat, with each domain's `in` and `out` split end to end."""
    data, splits = (
        workspace.run_data(result.run).data,
        workspace.run_data(result.run).splits.values(),
    )
    inputs = workspace.model_spec(result.run).preprocessing
    rows = np.concatenate([part for split in splits for part in split])
    x = np.asarray(inputs.apply(data.x[rows]), np.float32).reshape(len(rows), -1)
    sizes = np.array([[len(part) for part in split] for split in splits])
    arrays = {"x": x, "y": data.y[rows].astype(np.int64), "sizes": sizes}
    if inputs.bounds and result.hparams["clip"]:
        ends = [np.broadcast_to(end, inputs.input_shape).ravel() for end in inputs.bounds]
        arrays["bounds"] = np.array(ends, np.float32)
    if inputs.numeric is not None:
        arrays["movable"] = (np.arange(x.shape[1]) < inputs.numeric).astype(np.float32)
    return arrays


def export(source: Path, folder: Path) -> None:
    study, runs = read_study(source), []
    workspace = Workspace(study.spec, {}, Machine())
    folder.mkdir()
    for result in (result for result in study.results if result.records):
        run, dataset = result.run, study.dataset(result)
        settings = result.hparams | {"metric": dataset.metric, "rule": dataset.rule}
        if others := [name for name, values in SUPPORTED.items() if settings[name] not in values]:
            sys.exit(f"The peer cannot do {others[0]}={settings[others[0]]}.")
        (test_env,) = run.test_envs
        name = f"test{test_env}_trial{run.trial}.npz"
        if not (folder / name).exists():
            np.savez(folder / name, **table(workspace, result))
        runs.append(
            {
                "table": name,
                "test_env": test_env,
                "train_envs": run.train_envs(dataset),
                "classes": len(dataset.classes),
                "seed": result.records[0]["args"]["seed"],
                "hparams": result.hparams,
                "evaluations": [record["step"] for record in result.records],
            }
        )
    (folder / "runs.json").write_text(json.dumps(runs))


if __name__ == "__main__":
    export(*map(Path, sys.argv[1:]))
