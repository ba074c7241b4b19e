"""DomainBed's results, read as a study."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pydantic

from datjax.errors import UserError
from datjax.study.rules import default_rule
from datjax.study.store import archives
from datjax.study.store.records import (
    DONE,
    RECORDS,
    Record,
    Result,
    Status,
    StoredStudy,
    in_order,
    json_lines,
    read_study,
)
from datjax.study.store.spec import FILE_NAME, Dataset, Method, Run, StudySpec
from datjax.support.metrics import record_key
from datjax.support.names import normalise_name

if TYPE_CHECKING:
    from datjax.data.sources import Source

# Runs of one algorithm that differ in one of these are variants, and do not compete.
VARIANT_ARGUMENTS = ("hparams", "steps", "holdout_fraction")


class Arguments(pydantic.BaseModel, frozen=True):
    """Those of a record's `args` that tell the runs of a sweep apart."""

    dataset: str
    algorithm: str
    test_envs: tuple[pydantic.NonNegativeInt, ...]
    val_envs: tuple[pydantic.NonNegativeInt, ...] | None = None
    hparams_seed: int
    trial_seed: int
    hparams: str | None = None
    steps: int | None = None
    holdout_fraction: float | None = None


class SweepRun(NamedTuple):
    """One run of a sweep, as it is on disk."""

    args: Arguments
    folder: Path
    done: bool
    records: list[Record]


def read_results(path: Path) -> StoredStudy:
    """Read a study of ours, or else DomainBed's sweep folder, run folder or file of records."""
    if path.name == FILE_NAME:
        return read_study(path.parent)
    if archives.is_archive(path):
        return read_study(path)
    foreign = path.is_file() or (path / RECORDS).exists() or any(path.glob(f"*/{RECORDS}"))
    return read_sweep(path) if foreign and not (path / FILE_NAME).exists() else read_study(path)


def read_sweep(path: Path) -> StoredStudy:
    """Read DomainBed's records. A run in a folder is finished if it has its `done`.

    The runs of a file that is named directly all count as finished.
    """
    folders = [] if path.is_file() else [path, *sorted(filter(Path.is_dir, path.iterdir()))]
    all_runs = list(_runs_in(path, done=True)) if path.is_file() else []
    for folder in folders:
        all_runs += _runs_in(folder / RECORDS, (folder / DONE).exists())
    if not all_runs:
        raise UserError(
            f"{path} holds no record in DomainBed's format: a line of JSON with `step` and `args`. "
            f"A study of datjax is a folder, or a {archives.SUFFIX} of one."
        )

    by_dataset = defaultdict(list)
    # Of two folders with the same run, the finished one stands.
    for run in {run.args: run for run in sorted(all_runs, key=lambda run: run.done)}.values():
        by_dataset[run.args.dataset].append(run)
    datasets, methods, results = {}, {}, []
    for record_name, runs in sorted(by_dataset.items()):
        source = _benchmark(record_name)
        name = source.name if source else record_name
        datasets[name] = dataset = _dataset(name, source, runs)
        labels = _labels([run.args for run in runs])
        methods[name] = {label: Method(algorithm=_name(args)) for args, label in labels.items()}
        has_single = any(len(run.args.test_envs) == 1 for run in runs)
        results += [
            _result(run, _run(run.args, name, labels[run.args], dataset, has_single), source)
            for run in runs
        ]
    results.sort(key=lambda result: result.run.name)
    spec = StudySpec(datasets=datasets, methods=methods, runs=tuple(r.run for r in results))
    unread = set(folders[1:]) - {run.folder for run in all_runs}
    started = [folder for folder in sorted(unread) if any(folder.glob("*.txt"))]
    return StoredStudy(path, spec, results, tuple(started))


def _runs_in(file: Path, done: bool) -> Iterator[SweepRun]:
    """Yield each run that has records in `file`, which may hold several."""
    by_run = defaultdict(list)
    for record in json_lines(file):
        try:
            by_run[Arguments.model_validate(record.get("args"))].append(record)
        except pydantic.ValidationError:
            continue
    for args, records in by_run.items():
        if ordered := in_order(records):
            yield SweepRun(args, file.parent, done, ordered)


def _benchmark(record_name: str) -> "Source | None":
    from datjax.data.sources import BENCHMARKS  # loads the readers, which our own studies spare

    by_record_name = {normalise_name(source.record_name): source for source in BENCHMARKS.values()}
    return by_record_name.get(normalise_name(record_name))


def _dataset(name: str, source: "Source | None", runs: Sequence[SweepRun]) -> Dataset:
    """Describe a data set by its runs' records, and by any benchmark that has its name."""
    keys = {key for run in runs for key in run.records[0]}
    envs = [int(match[1]) for key in keys if (match := re.fullmatch(r"env(\d{1,4})_\w+", key))]
    held_out = {env for run in runs for env in run.args.test_envs + (run.args.val_envs or ())}
    if not envs or max(held_out, default=0) > max(envs):
        raise UserError(f"The records of {name} lack scores such as env0_in_acc for some domains.")
    domains = tuple(f"env{env}" for env in range(max(envs) + 1))
    return Dataset(
        record_name=runs[0].args.dataset,
        location=name,
        domains=source.domains if source and len(source.domains) == len(domains) else domains,
        rule=default_rule(any(run.args.val_envs for run in runs)),
        benchmark=source is not None,
        ceiling=source.ceiling if source else None,
        shift=source.shift if source else None,
    )


def _name(args: Arguments) -> str:
    return args.algorithm.lower().replace("_", "-")


def _labels(runs: Sequence[Arguments]) -> dict[Arguments, str]:
    """Label runs by their algorithm and the arguments that tell variants apart. ERM comes first."""
    values = defaultdict(set)
    for args in runs:
        for key in VARIANT_ARGUMENTS:
            values[args.algorithm, key].add(getattr(args, key))

    def label(args: Arguments) -> str:
        differing = [key for key in VARIANT_ARGUMENTS if len(values[args.algorithm, key]) > 1]
        marks = [f"{key}={value}" for key in differing if (value := getattr(args, key))]
        return " ".join([_name(args), *marks])

    in_table_order = sorted(runs, key=lambda args: (_name(args) != "erm", label(args)))
    return {args: label(args) for args in in_table_order}


def _run(args: Arguments, name: str, label: str, dataset: Dataset, has_single: bool) -> Run:
    """Return the run that `args` describe. `has_single` says that some run tests one domain."""
    run = Run(
        dataset=name,
        method=label,
        test_envs=tuple(sorted(args.test_envs)),
        val_envs=args.val_envs or (),
        draw=args.hparams_seed,
        trial=args.trial_seed,
    )
    if len(run.test_envs) == 2 and has_single:
        return run.model_copy(update={"kind": "pair"})
    if len(run.test_envs) > 1 and len(run.train_envs(dataset)) == 1:
        return run.model_copy(update={"kind": "single-source"})
    return run


def _result(sweep_run: SweepRun, run: Run, source: "Source | None") -> Result:
    # Beside a validation domain, OoD-Bench scores a whole test domain as its `out` split. Its
    # version of 2021, which spells the data set's name thus, scores it as `in`, as selection does.
    if run.val_envs and sweep_run.args.dataset != "NICOMixed":
        for record in sweep_run.records:
            for env in run.test_envs:
                if (whole := record.get(record_key(env, "out"))) is not None:
                    record[record_key(env, "in")] = whole
    outcome: dict[str, Any] = {"chance": 1 / source.num_classes} if source else {}
    status: Status = "done" if sweep_run.done else "interrupted"
    return Result(run, sweep_run.folder, status, sweep_run.records, outcome)
