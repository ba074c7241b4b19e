"""Training one model from Python: a study of one algorithm, with no domain held out."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from datjax.algorithms import ALGORITHMS, Algorithm, HParams
from datjax.api.model import Model
from datjax.api.request import read_request
from datjax.api.running import carry_out
from datjax.errors import UserError
from datjax.study.planning.final import check_final
from datjax.study.store.spec import FILE_NAME, read_spec
from datjax.support.files import user_path
from datjax.support.messages import python_api
from datjax.support.settings import declared


def _default_algorithm(settings: Mapping[str, Any], out: str | os.PathLike[str] | None) -> str:
    """Return ERM, unless a setting is DAT's own or the study in `out` has DAT and no ERM."""
    of_dat = declared(ALGORITHMS["dat"].hparams).keys() - declared(HParams).keys()
    begun = set()
    if out and ((folder := user_path(out)) / FILE_NAME).exists():
        begun = {run.method for run in read_spec(folder).runs}
    return "dat" if of_dat & settings.keys() or begun & {"erm", "dat"} == {"dat"} else "erm"


@python_api
def fit(
    x: Any,
    y: Any,
    domains: Any,
    algorithm: str | Algorithm | None = None,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    positive: Any = None,
    task: str | None = None,
    text: str | Sequence[str] | None = None,
    categorical: str | Sequence[str] | None = None,
    numeric: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] | None = None,
    verbatim: bool | None = None,
    draws: int = 1,
    combine: str | None = None,
    seed: int = 0,
    metric: str = "accuracy",
    select: str = "training-domain",
    devices: int | None = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Model:
    """Train on all domains, and return the model that does best on held-out parts of them.

    Args:
        x: A data frame, uint8 images `[n, height, width, channel]`, or numbers `[n, ...]`.
        y: Each row's class, as a number, a boolean or text. In a regression, its number, or a row
            of numbers.
        domains: Each row's site, device or source.
        algorithm: One name from `datjax list`, FILE.py:NAME, or an `Algorithm`. The default is
            `"erm"`, or `"dat"` if you give one of DAT's own settings, such as `eps`, or resume
            a study of DAT.
        groups: Rows that share a value, such as a patient's, stay on one side of each split.
        sample_weight: How much each row counts within its domain, or the name of that column of a
            frame. Rows are drawn in proportion to it, and it weighs the scores that choose.
        positive: Of two classes, the one that is looked for. By default it is the rarer.
        task: `"regression"` or `"classification"`. By default `y` holds classes, and is refused if
            it looks like a quantity.
        text: The columns of a frame that hold free text. If `x` is a list of texts, a name for it.
        categorical: The columns of a frame that hold categories, whatever they look like.
        numeric: The columns of a frame that hold quantities, though they look like codes.
        ignore: The columns of a frame that are no inputs.
        verbatim: Keep every spelling of a category apart, as with `--verbatim`.
        draws: Draws of the settings. The first is the defaults.
        combine: `"ensemble"` or `"soup"`: return one model that is made of the draws.
        seed: Of the splits, the draws and the weights.
        metric: What chooses the model, as with `--metric`. A regression's default is `mae`,
            or `geometric-mae` if it has several targets.
        select: The rule that chooses draw and checkpoint, as with `--select`.
        devices: How many to train on.
        out: A folder in which to keep the study, without the data. The same call resumes it.
        **settings: As with `--set`: `steps=500`, `eps=0.5`, `model="mlp"`, `frozen=True`, ...
            `model` may also be a Linen or NNX module, and `optimizer` an Optax transformation.
    """
    asked: dict[str, Any] = {
        "data": (x, y, domains, groups),
        "algorithm": _default_algorithm(settings, out) if algorithm is None else algorithm,
        "test_domain": "none",
    }
    asked |= {"draws": draws, "combine": combine, "seed": seed, "select": select, "set": settings}
    asked |= {"task": task, "text": text, "verbatim": verbatim, "sample_weight": sample_weight}
    asked |= {
        "positive": positive,
        "categorical": categorical,
        "numeric": numeric,
        "ignore": ignore,
    }
    asked["metric"] = None if metric == "accuracy" else metric  # which leaves the task its default
    request = read_request(asked | {"devices": devices, "out": out})
    ((name, dataset),) = request.plan.spec.datasets.items()
    spec = request.plan.spec
    if (
        len(methods := list({run.method for run in spec.runs if not spec.is_combined_from(run)}))
        != 1
    ):
        raise UserError("fit trains one algorithm. To compare several, use datjax.run.")
    check_final(dataset.domains)
    study = carry_out(request).study
    return study.model(methods[0], "none", train_domain="all", trial=seed, data=name)
