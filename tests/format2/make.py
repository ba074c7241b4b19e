"""Writes the files beside it: python tests/format2/make.py

Once a release has this format they are never made again, since later releases must open them.
"""

import contextlib
import json
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd

import datjax
from datjax.study.spec import read_spec, write_spec
from datjax.training.loop import Training

HERE = Path(__file__).resolve().parent


def run_until_dats_second_evaluation() -> None:
    evaluate = Training._evaluate

    def then_ctrl_c(training: Training) -> None:
        evaluate(training)
        if training.job.program.algorithm.deltas and len(training.progress.records) == 2:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    shutil.rmtree("study", ignore_errors=True)
    with (
        mock.patch.object(Training, "_evaluate", then_ctrl_c),
        contextlib.suppress(KeyboardInterrupt),
    ):
        datjax.run("study.toml", out="study")
    for lock in Path("study").rglob(".lock"):
        lock.unlink()
    spec = read_spec(Path("study"))
    data = spec.datasets["visits"].model_copy(update={"location": "visits.csv"})
    write_spec(Path("study"), spec.model_copy(update={"datasets": {"visits": data}}))


def expected(unbroken: datjax.Study) -> dict[str, object]:
    visits, model = pd.read_csv("visits.csv"), unbroken.model("erm")
    older = pd.concat([visits] * 4).assign(age=lambda rows: rows.age + 5)
    found = {
        "erm": unbroken.scores().query("algorithm == 'erm'")["mean"].iloc[0],
        "dat loss": unbroken.records().query("algorithm == 'dat'").loss.iloc[-1],
        "table": model.predict_proba(visits[:4]).tolist(),
    }
    models = {"saved": unbroken.model("dat"), "adapted": model.adapt(older, force=True)}
    for name, one in models.items():
        one.save(f"{name}.safetensors")
        found[name] = one.predict_proba(visits[:4]).tolist()
    return found


if __name__ == "__main__":
    with contextlib.chdir(HERE), tempfile.TemporaryDirectory() as scratch:
        for name in ("visits.csv", "study.toml"):
            shutil.copy(HERE.with_name("format1") / name, name)
        answers = expected(datjax.run("study.toml", out=scratch))
        Path("expected.json").write_text(json.dumps(answers, indent=1) + "\n")
        run_until_dats_second_evaluation()
