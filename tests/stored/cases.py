"""The stored studies: how each is trained, where it is stopped, and what is asked of it.

A release runs this file to make the archives, and the tests run it with today's code. So it uses
only what the manual shows. Paths are relative to a case's folder. Never change a case that has an
archive: add another.
"""

import contextlib
import csv
import io
import json
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import datjax
from datjax.cli import main

ROLES = "--label outcome --domain site"
TABLE = f"--data table.csv {ROLES}"
SHORT = "--steps 31 --set eval_every=10 batch_size=8"
SMALL = f"{SHORT} lr=0.03 width=4 depth=1"
SMALL_TABLE_MODEL = "model=table width=4 depth=1"
ONE_RUN = f"--algorithm erm --test-domain c {SMALL}"
PIXELS = "--model mlp --image-size 8 --augment none"
KEYWORDS = {"steps": 31, "eval_every": 10, "batch_size": 8, "lr": 0.03, "width": 4, "depth": 1}


def command(line):
    """Run a command of datjax in this process, and return its standard output."""
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as printed:
        try:
            main(line.split())
        except SystemExit as stopped:
            if stopped.code == 130:
                raise KeyboardInterrupt from None
            assert not stopped.code, f"datjax {line} ended with status {stopped.code}"
    printed.seek(0)
    return printed.read()


def run(flags):
    return lambda out: command(f"run {flags} --out {out}")


def read_table():
    return pd.read_csv("table.csv")


def read_mixed_table():
    """Two columns have cells of several types, which format 1 took all as text."""
    frame = read_table()
    cells = {"level": [1, 0.1, np.float32(0.3), "3", None], "code": ["x", "y", "z", True, 1.0]}
    mixed = {name: np.resize(np.array(some, object), len(frame)) for name, some in cells.items()}
    return frame.assign(**mixed)


def read_arrays():
    return np.load("arrays.npz")["x"]


def files_in(folder):
    return lambda: sorted(map(str, Path(folder).glob("c/*/*")))


def read_manifest():
    return list(read_table().file)


def fit_frame(out):
    frame = read_mixed_table()
    x, groups = frame.drop(columns=["outcome", "site"]), np.arange(len(frame)) // 2
    datjax.fit(x, frame.outcome == "ill", frame.site, groups=groups, out=out, **KEYWORDS)


def read_table_with_commas():
    """Format 1 made text of these cells, and so read the number 1.234 as 1,234."""
    return read_table().assign(level=np.resize(np.array(["1,5", 1.234, "7,25"], object), 90))


def fit_frame_with_commas(out):
    frame = read_table_with_commas()
    x = frame.drop(columns=["outcome", "site"])
    datjax.fit(x, frame.outcome, frame.site, "erm", out=out, **KEYWORDS)


def fit_arrays(out):
    stored = np.load("arrays.npz")
    keywords = KEYWORDS | {"model": "mlp", "augment": "none"}
    datjax.fit(stored["x"], stored["y"], stored["domains"], "erm", out=out, **keywords)


def own_objects():
    defined = runpy.run_path("plugin.py", run_name="own_objects")
    return [defined["Spread"], defined["Squashed"]()]


def run_objects(out):
    spread, network = own_objects()
    keywords = {key: KEYWORDS[key] for key in KEYWORDS.keys() - {"width", "depth"}}
    keywords |= {"label": "outcome", "domain": "site", "test_domain": "c", "model": network}
    datjax.run(read_table(), algorithm={"erm": "erm", "spread": spread}, out=out, **keywords)


def saved(**wanted):
    return lambda study: {"saved": datjax.load(study, trust=True, **wanted)}


def only_model(study):
    return saved()(study)


def no_models(study):
    return {}


def adapted_and_calibrated(study):
    model, frame = datjax.load(study, algorithm="erm", test_domain="c"), read_table()
    older = frame.assign(age=frame.age + 5)
    return {
        **{name: model.adapt(older, name, force=True) for name in ("infomax", "prior")},
        "calibrated-by-study": model.calibrate(study),
        "calibrated-by-rows": model.calibrate(frame[-30:], frame.outcome[-30:]),
    }


def with_decisions(study):
    model, frame = datjax.load(study), read_table()
    decided = model.calibrate(
        frame.drop(columns="site"), frame.outcome, sensitivity=0.9, coverage=0.9
    )
    return {"decided": decided, "labelled": model.adapt(frame[-30:], labels=frame.outcome[-30:])}


def with_intervals(study):
    frame = read_table()
    return {
        "intervals": datjax.load(study).calibrate(
            frame.drop(columns="site"), frame.stay, coverage=0.9
        )
    }


@dataclass(frozen=True)
class Case:
    """One study, which each release of `formats` stopped with Ctrl-C and then resumed."""

    inputs: str  # the function of inputs.py that writes its files
    train: Callable[[str], object]  # trains it into a folder, or resumes it there
    stop_in: str = ""  # a part of the name of the run that is stopped, if not the first
    formats: range = range(1, 3)
    rows: Callable[[], object] | None = read_table  # what its models predict in Python
    files: str | None = "table.csv"  # what the commands predict and score
    models: Callable[[str], dict] = only_model  # those to keep as files of their own
    resume: Callable[[str], object] | None = None  # in place of `train`, if it asks for more
    prepare: Callable[[], object] = lambda: None  # the release's work before it trains
    extends: tuple[int, str] | None = None  # the earlier format's stopped study that it grows from
    objects: Callable[[], list] | None = None  # Python objects that its models need
    extra: str | None = None  # an optional package that it needs

    def finish(self, study):
        (self.resume or self.train)(study)


FIRST, SECOND, THIRD, LATER = range(1, 2), range(2, 3), range(3, 4), range(2, 4)
PHOTOS = {"rows": files_in("photos"), "files": "photos"}
TEXT = f"{TABLE} --text note --model backbone --test-domain c"
GROWING = f"--data photos {PIXELS} --test-domain c --steps 31 --set eval_every=10 width=4 depth=1"
SOURCE = f"{TABLE} --algorithm erm --draws 2 {SHORT} width=4 depth=1"

CASES = {
    # Tables, and each rule of reading them that has changed
    "table": Case(
        "table",
        run(f"{TABLE} --algorithm erm,dat,irm --test-domain c {SMALL}"),
        stop_in="_dat_",
        models=saved(algorithm="dat"),
    ),
    "defaults": Case("table", run(f"{TABLE} --algorithm erm --test-domain c --set width=8")),
    "groups": Case(
        "crossing_groups",
        run(
            f"{TABLE} --group patient --metric auroc --balance classes {ONE_RUN} missing_flags=true"
        ),
    ),
    "dates": Case("dates_and_large_numbers", run(f"{TABLE} {ONE_RUN}")),
    "first-rules": Case(
        "first_rules_by_choice", run(f"study.toml {ROLES} {ONE_RUN}"), formats=range(2, 3)
    ),
    "file-names": Case("names_of_recordings", run(f"{TABLE} {ONE_RUN}"), formats=FIRST),
    "parquet": Case(
        "listed_categories",
        run(f"--data table.parquet {ROLES} {ONE_RUN}"),
        rows=lambda: pd.read_parquet("table.parquet"),
        files="table.parquet",
    ),
    "xlsx": Case(
        "workbook", run(f"--data table.xlsx {ROLES} {ONE_RUN}"), rows=None, files="table.xlsx"
    ),
    "ods": Case(
        "spreadsheet_with_errors",
        run(f"--data table.ods {ROLES} {ONE_RUN}"),
        rows=None,
        files="table.ods",
    ),
    "regression": Case(
        "quantities",
        run(
            "--data table.csv --task regression --label stay --label cost --domain site "
            f"--algorithm dat --baselines linear --test-domain c {SMALL}"
        ),
        formats=SECOND,
        models=saved(algorithm="dat"),
    ),
    # The model for tables
    "trees": Case(
        "many_levels_and_gaps",
        run(f"{TABLE} --algorithm dat --test-domain c {SHORT} {SMALL_TABLE_MODEL} trees=5"),
        formats=THIRD,
        models=with_decisions,
    ),
    "trees-for-quantities": Case(
        "quantities",
        run(
            "--data table.csv --task regression --label stay --ignore cost --domain site "
            f"--algorithm erm --test-domain c {SHORT} {SMALL_TABLE_MODEL} trees=5"
        ),
        formats=THIRD,
        models=with_intervals,
    ),
    "two-networks": Case(
        "arrays",
        run(
            "--data arrays.npz --algorithm erm --draws 2 --combine ensemble,soup --test-domain 2 "
            f"{SHORT} {SMALL_TABLE_MODEL} trees=0"
        ),
        formats=THIRD,
        rows=read_arrays,
        files="arrays.npz",
        models=saved(algorithm="erm+ensemble"),
    ),
    # Other kinds of input
    "arrays": Case(
        "arrays",
        run(f"--data arrays.npz --algorithm erm --test-domain 2 {SMALL}"),
        rows=read_arrays,
        files="arrays.npz",
    ),
    "frame-in-memory": Case("table", fit_frame, rows=read_mixed_table, files=None),
    "mixed-cells": Case(
        "table", fit_frame_with_commas, formats=FIRST, files=None, rows=read_table_with_commas
    ),
    "images-in-memory": Case("image_arrays", fit_arrays, rows=read_arrays, files="arrays.npz"),
    "images": Case(
        "odd_images",
        run(f"--data photos --skip-corrupt {PIXELS} {ONE_RUN}"),
        rows=files_in("photos"),
        files="photos/c photos/a/dog/signed.tif",
    ),
    "augmented": Case(
        "images", run(f"--data photos --model mlp --image-size 8 {ONE_RUN}"), **PHOTOS
    ),
    "deep-images": Case("deep_images", run(f"{TABLE} {PIXELS} {ONE_RUN}"), rows=read_manifest),
    "benchmark": Case(
        "nothing",
        run(f"--data tinted-digits --algorithm dat --average swad {SMALL} eval_limit=64"),
        rows=lambda: np.arange(4 * 8 * 8 * 2).reshape(4, 8, 8, 2).astype(np.uint8),
        files=None,
    ),
    "frozen-resnet": Case(
        "images_and_resnet",
        run(
            f"--data photos --model resnet18 --weights backbone --frozen --image-size 32 {ONE_RUN}"
        ),
        models=no_models,
        **PHOTOS,
    ),
    "frozen-transformer": Case(
        "images_and_transformer",
        run(f"--data photos --model backbone --frozen {ONE_RUN}"),
        formats=LATER,
        **PHOTOS,
    ),
    "frozen-text": Case(
        "texts_and_encoder",
        run(f"{TEXT} --algorithm dat {SMALL}"),
        formats=LATER,
        extra="tokenizers",
    ),
    "tuned-text": Case(
        "texts_and_encoder",
        run(f"{TEXT} --no-frozen --algorithm erm {SHORT} lr=0.003"),
        formats=SECOND,
        extra="tokenizers",
    ),
    "lora": Case(
        "texts_and_encoder",
        run(f"{TEXT} --algorithm erm {SHORT} lr=0.003 lora_rank=2"),
        formats=SECOND,
        extra="tokenizers",
    ),
    "sound": Case(
        "sounds",
        run(f"--data sounds --algorithm erm --test-domain c {SHORT} width=4"),
        formats=LATER,
        rows=files_in("sounds"),
        files="sounds",
        extra="soundfile",
    ),
    # Both releases let the test domain's inputs decide offsets, ranges, rates and lengths
    "copies": Case("copies_and_outliers", run(f"{TABLE} {ONE_RUN}")),
    "bright-site": Case(
        "deep_images_with_a_bright_site", run(f"--data photos {PIXELS} {ONE_RUN}"), **PHOTOS
    ),
    "slow-site": Case(
        "sounds_with_a_slow_site",
        run(f"--data sounds --model mlp {ONE_RUN}"),
        formats=SECOND,
        rows=files_in("sounds"),
        files="sounds",
        extra="soundfile",
    ),
    # Searches, protocols and derived runs
    "search": Case(
        "search",
        run(f"study.toml {ROLES} --test-domain c --draws 2 --steps 31 --set eval_every=10 width=4"),
        stop_in="_draw1_",
    ),
    "leave-one-out": Case(
        "table",
        run(f"{TABLE} --select leave-one-out --trials 2 --seed 3 {ONE_RUN}"),
        stop_in="_pair",
        models=saved(trial=4),
    ),
    "single-source": Case(
        "table", run(f"{TABLE} --train-domain a --select oracle --algorithm erm {SMALL}")
    ),
    "halving": Case(
        "table",
        run(
            f"{TABLE} --algorithm erm --test-domain c --strategy halving --draws 5 "
            "--steps 41 --set eval_every=5 batch_size=8 width=4 depth=1"
        ),
        formats=SECOND,
    ),
    "optimiser": Case(
        "table",
        run(f"{TABLE} {ONE_RUN} optimizer=sgd momentum=0.9 schedule=cosine warmup=3 clip_norm=1"),
        formats=SECOND,
    ),
    "adapted": Case(
        "table",
        run(
            f"{TABLE} --algorithm erm --adapt none,infomax,centre,prior --baselines linear,trees "
            f"--test-domain b --test-domain c {SMALL}"
        ),
        stop_in="_erm_test2",
        formats=SECOND,
        models=adapted_and_calibrated,
    ),
    "folds": Case(
        "five_sites",
        run(f"{TABLE} --folds 2 --val-domain e --algorithm erm {SMALL}"),
        formats=SECOND,
        models=no_models,
    ),
    "forward": Case(
        "quarters",
        run(f"{TABLE} --period quarter --test-domain next --algorithm erm {SMALL}"),
        formats=SECOND,
        models=no_models,
    ),
    "final": Case(
        "table",
        run("--from source --test-domain none"),
        prepare=lambda: run(SOURCE)("source"),
    ),
    "final-of-split": Case(
        "official_split",
        run("--from source --test-domain none"),
        formats=SECOND,
        prepare=lambda: run(f"{TABLE} --split part --algorithm erm {SMALL}")("source"),
    ),
    "grown": Case(
        "images",
        run(f"{GROWING} --algorithm erm"),
        resume=run(f"{GROWING} --algorithm erm,sd --draws 2"),
        models=saved(algorithm="sd"),
        **PHOTOS,
    ),
    "extended": Case(
        "nothing",
        run(f"{TABLE} --algorithm erm,vrex --adapt none,prior --draws 2 --test-domain c {SMALL}"),
        stop_in="_vrex_",
        formats=range(2, 3),
        models=saved(algorithm="vrex"),
        extends=(1, "dates"),
    ),
    # Users' own code
    "plugin": Case(
        "plugin",
        run(
            f"{TABLE} --algorithm plugin.py:Spread,plugin.py:Shares --model plugin.py:Squashed "
            f"--test-domain c {SHORT} lr=0.03 spread.weight=3"
        ),
        models=saved(algorithm="Spread"),
    ),
    "plugin-setting": Case(
        "plugin", run(f"{TABLE} --algorithm plugin.py:Warm --test-domain c {SMALL} warmup=2")
    ),
    "neighbour": Case(
        "plugin_with_neighbour", run(f"{TABLE} --algorithm plugin.py:Gap --test-domain c {SMALL}")
    ),
    "plugin-layers": Case(
        "images_and_plugin",
        run(
            "--data photos --model plugin.py:Pooled --image-size 8 --augment none "
            f"--algorithm erm --test-domain c {SHORT} lr=0.03"
        ),
        formats=FIRST,
        **PHOTOS,
    ),
    "objects": Case(
        "plugin",
        run_objects,
        stop_in="_spread",
        formats=SECOND,
        files=None,
        models=lambda study: {"saved": datjax.load(study, algorithm="spread", code=own_objects())},
        objects=own_objects,
    ),
}


def report(study):
    return json.loads(command(f"report {study} --format json"))


def predictions(case, path, format):
    """Return what the model at `path` makes of the case's rows and files."""
    answers = {}
    if case.rows:
        objects = {"code": case.objects()} if case.objects else {}
        model, rows = datjax.load(path, trust=True, **objects), case.rows()
        answers["predict"] = model.predict(rows).tolist()
        if not getattr(model, "targets", None):
            answers["predict_proba"] = model.predict_proba(rows).tolist()
    if case.files:
        printed = command(f"predict {path} {case.files} --trust --format csv")
        answers["command"] = [list(map(_number, line)) for line in csv.reader(io.StringIO(printed))]
    if case.files and " " not in case.files and format > 1:  # the first release could not score
        printed = command(f"score {path} {case.files} --trust --format json")
        answers["scores"] = json.loads(printed)["scores"]
    return answers


def study_predictions(case, study, format):
    """Return the `predictions` of each run that has kept its model, by the run's name."""
    runs = sorted(path.parent for path in Path(study).glob("*/model.safetensors"))
    return {folder.name: predictions(case, folder, format) for folder in runs}


def _number(cell):
    try:
        return float(cell)
    except ValueError:
        return cell
