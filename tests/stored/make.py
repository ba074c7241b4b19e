"""Write the archives that a format lacks, with its release: python -m tests.stored.make FORMAT

An archive that exists is never made again, since later releases must open it. For a new format, add
its release to `archives.RELEASES`. Further arguments name the cases to make. An archive holds:

    stopped/       the study after a Ctrl-C in the middle of a run
    finished/      that study after the release resumed it
    models/        models in files of their own
    expected.json  the release's reports and predictions
    the case's inputs
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import datjax
from datjax.training.loop import Training
from tests.stored import archives, cases
from tests.stored.archives import MADE_IN, RELEASES

ROOT = archives.HERE.parents[1]


def train_until_ctrl_c(case):
    """Press Ctrl-C half-way through a run. The engine is patched, so that no clock decides when."""
    pause = Training._pause

    def press_and_pause(training):
        is_half_way = training.progress.done >= training.job.settings.steps // 2
        if is_half_way and case.stop_in in training.hooks.checkpoints.parent.name:
            signal.raise_signal(signal.SIGINT)
        pause(training)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        mock.patch.object(Training, "_pause", press_and_pause),
        contextlib.suppress(KeyboardInterrupt),
    ):
        case.train("stopped")
    assert list(Path("stopped").glob("*/checkpoints/*")), "no run was stopped"


def train_and_ask(case, format):
    """Make a case's studies and models in the current folder, and return the release's answers."""
    case.prepare()
    train_until_ctrl_c(case)
    shutil.copytree("stopped", "finished")
    case.finish("finished")
    models = {}
    for name, model in case.models("finished").items():
        model.save(path := f"models/{name}.safetensors")
        models[name] = cases.predictions(case, path, format)
    return {
        "python": list(sys.version_info[:2]),
        "stopped": cases.report("stopped"),
        "finished": cases.report("finished"),
        "predictions": cases.study_predictions(case, "finished", format),
        "models": models,
    }


def make_as_release(format, inputs, names):
    assert not Path(datjax.__file__).is_relative_to(ROOT), "this is today's datjax"
    for name in names:
        shutil.copytree(inputs / name, MADE_IN)
        try:
            with archives.inside(MADE_IN, format):
                answers = train_and_ask(cases.CASES[name], format)
            (MADE_IN / "expected.json").write_text(json.dumps(answers))
            archives.pack(MADE_IN, format, name)
        finally:
            shutil.rmtree(MADE_IN)


def write_inputs(case, folder):
    from tests.stored import inputs  # which needs today's datjax

    folder.mkdir()
    getattr(inputs, case.inputs)(folder)
    if case.extends:
        shutil.unpack_archive(archives.archive(*case.extends), folder, filter="data")
        for made in ("finished", "models"):
            shutil.rmtree(folder / made)


def make(format, names):
    """Write the inputs, and run this file again with the release in place of today's datjax."""
    names = names or [name for name, case in cases.CASES.items() if format in case.formats]
    names = [name for name in names if not archives.archive(format, name).exists()]
    with tempfile.TemporaryDirectory() as scratch:
        git = ["git", "-C", ROOT, "archive", "--prefix=release/", RELEASES[format], "datjax"]
        subprocess.run(["tar", "-x"], input=subprocess.check_output(git), cwd=scratch, check=True)
        for name in names:
            write_inputs(cases.CASES[name], Path(scratch, name))
        environment = {
            "PYTHONPATH": os.pathsep.join([f"{scratch}/release", str(ROOT)]),
            "JAX_PLATFORMS": "cpu",
            "DATJAX_WORKERS": "1",
            "DATJAX_CACHE_DIR": f"{scratch}/cache",
        }
        again = [sys.executable, "-P", __file__, str(format), "--as-release", scratch, *names]
        subprocess.run(again, env=os.environ | environment, check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [format, "--as-release", inputs, *names]:
            make_as_release(int(format), Path(inputs), names)
        case [format, *names]:
            make(int(format), names)
        case _:
            sys.exit(__doc__)
