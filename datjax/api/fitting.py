"""Training from Python, by the path that `datjax run --test-domain none` takes."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

from datjax.algorithms import Algorithm
from datjax.api.model import Model
from datjax.data.memory import original_labels
from datjax.data.options import DEFAULTS
from datjax.errors import UserError
from datjax.files import user_path
from datjax.inference.saved import read_model, write_model
from datjax.study.execution.machine import Machine
from datjax.study.execution.running import run_study
from datjax.study.finding import Wanted, find_model
from datjax.study.planning.config import Config, parse
from datjax.study.planning.final import check_final
from datjax.study.planning.plan import plan_study


def fit(
    x: Any,
    y: Any,
    domains: Any,
    algorithm: str | Algorithm = "dat",
    *,
    groups: Any = None,
    draws: int = 1,
    seed: int = 0,
    metric: str = "accuracy",
    select: str = "training-domain",
    devices: int | None = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Model:
    """Trains on all domains, and returns the model that does best on held-out parts of them.

    Args:
        x: A data frame, uint8 images `[n, height, width, channel]`, or numbers `[n, ...]`.
        y: Each row's class, as a number, a boolean or text.
        domains: Each row's site, device or source.
        algorithm: One name from `datjax list`, FILE.py:NAME, or an `Algorithm`.
        groups: Rows that share a value, such as a patient's, stay on one side of each split.
        draws, seed, metric, select, devices: As the flags of `datjax run`.
        out: A folder in which to keep the study, without the data. The same call resumes it.
        **settings: As with `--set`: `steps=500`, `eps=0.5`, `model="mlp"`, `frozen=True`, ...
            `model` may also be a Linen or NNX module.
    """
    data = x, y, domains, groups
    asked: dict[str, Any] = {"algorithm": algorithm, "test_domain": "none", "draws": draws}
    asked |= {"seed": seed, "metric": metric, "select": select, "set": settings}
    plan = plan_study(Config(), parse(Config, asked, "the arguments of fit"), data=data)
    ((name, dataset),) = plan.spec.datasets.items()
    methods = list(plan.spec.methods[name])
    if len(methods) != 1:
        raise UserError("fit trains one algorithm. To compare several, use `datjax run`.")
    check_final(dataset.domains)

    with tempfile.TemporaryDirectory(prefix="datjax-") as scratch:
        folder = Path(scratch) / "study" if out is None else user_path(out)
        run_study(plan, folder, Machine(devices=devices))
        path = find_model(folder, Wanted(name, methods[0], "none", "all", seed))
        saved = read_model(path, trust=True, objects=plan.objects)  # the caller's own code
        labels = original_labels(saved.spec.classes, data, DEFAULTS)
        if all(isinstance(label, bool | int | float | str) for label in labels):  # JSON's types
            saved = dataclasses.replace(saved, labels=labels)
            write_model(path, saved)
    return Model(saved)
