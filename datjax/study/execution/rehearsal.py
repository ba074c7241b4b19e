"""Whether adapting helps on these data, as found without the run's test domains."""

import dataclasses
from typing import Any

from datjax.algorithms.base import HParams
from datjax.algorithms.erm import ERM
from datjax.inference.adapting import Request
from datjax.inference.saved import SavedModel
from datjax.metrics import METRICS
from datjax.settings import fill
from datjax.study.execution.deriving import adapted_scores
from datjax.study.execution.jobs import JobBuilder
from datjax.study.rules import mean_score
from datjax.study.spec import Run
from datjax.timing import phase
from datjax.training.loop import Hooks, Training

MOST_DOMAINS = 4  # each costs a training of ERM


def rehearse(builder: JobBuilder, run: Run) -> dict[str, Any] | None:
    """Holds some training domains out in turn, and gives what infomax gains on each."""
    dataset = builder.spec.datasets[run.dataset]
    envs = run.train_envs(dataset)
    if len(envs) < 2:
        return None
    spread = dict.fromkeys(envs[i * len(envs) // MOST_DOMAINS] for i in range(MOST_DOMAINS))
    found = {dataset.domains[env]: _gain(builder, run, env) for env in spread}
    gains = {name: gain for name, gain in found.items() if gain is not None}
    return {"metric": dataset.metric, "gains": gains} if gains else None


def _gain(builder: JobBuilder, run: Run, env: int) -> float | None:
    inner = run.model_copy(update={"test_envs": (*run.test_envs, env)})
    (job, model_spec), others = (
        builder.job(inner),
        inner.train_envs(builder.spec.datasets[run.dataset]),
    )
    model_spec = model_spec.model_copy(update={"algorithm": "erm"})
    job = dataclasses.replace(
        job,
        program=dataclasses.replace(job.program, algorithm=ERM),
        hp=fill(HParams, model_spec.algorithm_settings),
        settings=dataclasses.replace(job.settings, eval_every=job.settings.steps),
    )
    training = Training(job, Hooks(rank=lambda record: record["step"]))
    training.run()
    before = training.progress.records[-1]
    with phase("adapting"):
        model = SavedModel(
            model_spec, training.best, {"accuracy": mean_score(before, others, "out", "accuracy")}
        )
        after = before | adapted_scores(model, job, env, Request("infomax"))[1]
    old, new = (mean_score(record, [env], "in", job.metric) for record in (before, after))
    return None if old is None or new is None else METRICS[job.metric].merit(new - old)
