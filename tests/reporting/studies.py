"""Studies whose scores are written by hand, in place of training."""

import json

from datjax.study.store.spec import Dataset, Method, Run, StudySpec
from tests.studies import store_records, store_spec


def dataset(domains=("a", "b", "c"), **others):
    return Dataset(**{"record_name": "Toy", "location": "toy", "domains": domains} | others)


def make_method(**fields):
    return Method(**fields)


def record(step, scores, key="acc"):
    """`scores` holds each domain's (in, out) in per cent, or one figure for both."""
    content = {"step": step}
    for env, score in enumerate(scores):
        both = score if isinstance(score, tuple) else (score, score)
        for split, value in zip(("in", "out"), both, strict=True):
            content[f"env{env}_{split}_{key}"] = None if value is None else value / 100
    return content


class Builder:
    def __init__(self, folder, **datasets):
        self.folder, self.datasets = folder, datasets or {"toy": dataset()}
        self.methods, self.runs = {name: {} for name in self.datasets}, []

    def add(
        self,
        label,
        test_envs,
        *checkpoints,
        status="done",
        hparams=None,
        method=None,
        majority=50,
        key="acc",
        seconds=30.0,
        step_times=(),
        **roles,
    ):
        """One run, with a checkpoint every 100 steps."""
        roles = {"dataset": next(iter(self.datasets)), "draw": 0, "trial": 0} | roles
        run = Run(method=label, test_envs=test_envs, **roles)
        self.runs.append(run)
        self.methods[run.dataset][label] = method or Method(algorithm=label)
        if status == "waiting":
            return run
        folder = self.folder / run.name
        folder.mkdir(parents=True)
        about = {"hparams": hparams or {}, "args": {"seed": 7 + run.draw}}
        records = [record(100 * i, scores, key) | about for i, scores in enumerate(checkpoints)]
        for content, step_time in zip(records, step_times, strict=False):
            content["step_time"] = step_time
        store_records(folder, records)
        if status == "done":
            baseline = record(0, [majority] * len(self.datasets[run.dataset].domains), key)
            outcome = {"records": len(records), "seconds": seconds, "baseline": baseline}
            (folder / "done").write_text(json.dumps(outcome))
        elif status in ("diverged", "failed", "pruned"):
            outcome = {"status": status, "cause": f"it [b]{status}", "step": 130}
            (folder / "stopped.json").write_text(json.dumps(outcome))
        return run

    def fill(self, label, by_trial, **others):
        """For each trial and each domain, a run that scores thus on it when it is held out."""
        for trial, scores in enumerate(by_trial):
            for env, score in enumerate(scores):
                checkpoint = [score if other == env else 70 for other in range(len(scores))]
                self.add(label, (env,), checkpoint, trial=trial, **others)
        return self

    def write(self, **others):
        self.folder.mkdir(exist_ok=True)
        content = {"datasets": self.datasets, "methods": self.methods, "runs": self.runs}
        store_spec(self.folder, StudySpec(**content, **others))
        return self.folder


def read_json(datjax, *arguments):
    return json.loads(datjax("report", *arguments, "--format", "json").out)


def read_cells(datjax, *arguments):
    """By algorithm and test domain."""
    cells = read_json(datjax, *arguments)["cells"]
    return {(cell["algorithm"], cell["test_domain"]): cell for cell in cells}


def words(text):
    """`text` with its wrapping and padding undone."""
    return " ".join(text.split())
