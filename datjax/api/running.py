"""Starting a study, or taking it further."""

import contextlib
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from datjax.algorithms import Algorithm
from datjax.api import dry_run as planning
from datjax.api import estimate as estimating
from datjax.api.request import Request, read_request
from datjax.api.study import Made, Study
from datjax.study.launch.on_several_hosts import connected
from datjax.study.launch.running import run_study
from datjax.study.store.records import StoredStudy, read_study
from datjax.study.store.spec import Run
from datjax.support.messages import python_api

log = logging.getLogger(__name__)
Named = str | Algorithm


@python_api
def run(
    data: Any = None,
    *,
    label: str | Sequence[str] | None = None,
    domain: str | Sequence[str] | None = None,
    algorithm: Named | Sequence[Named] | Mapping[str, Named] | None = None,
    test_domain: str | Sequence[str] | None = None,
    draws: int | None = None,
    trials: int | None = None,
    out: str | os.PathLike[str] | bool | None = None,
    redo: Named | Sequence[Named] | None = None,
    from_: Study | str | os.PathLike[str] | None = None,
    file: str | os.PathLike[str] | None = None,
    workers: int | Literal["auto"] | None = None,
    dry_run: bool = False,
    estimate: bool = False,
    details: bool = False,
    **more: Any,
) -> Study:
    """Train and compare algorithms, each with one domain held out at a time.

    The keywords are the flags of the command `datjax run`, which gives the same records.

    Args:
        data: A benchmark's name or a path, or a list of them; a pandas, Polars or Arrow frame;
            `(x, y, domains)`, with `groups` as an optional fourth; or a study file. Without
            any, this runs the demo.
        label: The column to predict. With `task="regression"` it holds numbers, and there may be
            several.
        domain: The column that names each row's site, device or source, or several that do.
            Without any, random folds are held out, which give no estimate for a new site.
        algorithm: Names, `"all"`, FILE.py:NAME or `Algorithm` objects, as a list or by label.
            By default ERM and DAT.
        test_domain: The domains to hold out in turn, `"each"`, `"next"` for each after those
            before it, or `"none"` for a final model.
        draws: Draws of the settings. The first is the defaults.
        trials: Repeats with other splits and seeds.
        out: The study's folder, or `True` for `runs/NAME`. The same call resumes it, and trains
            only what it lacks. Without one, nothing stays on disk after the `Study` is gone.
        redo: Methods whose runs in `out` are discarded and trained again, as after an edit.
        from_: A study whose best method and settings are to be trained on all domains.
        file: A study file, which the other arguments override.
        workers: Processes that share the runs, or `"auto"` for one a GPU or core. By default,
            and always for objects and data in memory, this process trains.
        dry_run: Make every check, print the size of the plan, and return its runs untrained.
        estimate: Make every check, time a few steps of each algorithm, print the time and memory
            that the study will take on this machine, and return its runs untrained.
        details: Print the long form of an estimate, or else of a dry run, which lists each run,
            setting and search range.
        **more: Any other flag, such as `metric="auroc"`, `strategy="halving"` or `ignore="id"`;
            `sample_weight=`, a column or an array; `baselines=["linear", SVC()]`, with any
            scikit-learn estimator, as a list or by label;
            a study file's tables `set`, `default`, `search`, `grid` and `variant`; and any setting,
            such as `steps=500`, `eps=0.5` or `model=MyModule()`. A setting for one algorithm is
            `set={"dat.eps": 0.5}`.

    Raises:
        UserError: For a mistake in the arguments or the data, before anything is trained. A run
            that fails or diverges raises nothing: it is logged, and shown by `Study.runs`.

    Examples:
        >>> study = run(frame, label="y", domain="site", trials=3)  # doctest: +SKIP
        >>> study.scores()  # doctest: +SKIP
    """
    named: dict[str, Any] = {
        "label": label,
        "domain": domain,
        "algorithm": algorithm,
        "test_domain": test_domain,
    }
    named |= {"draws": draws, "trials": trials, "out": out, "redo": redo, "from_": from_}
    named |= {"dry_run": dry_run, "estimate": estimate, "details": details}
    request = read_request({"data": data, "file": file, "workers": workers, **named, **more})
    if untrained := preview(request):
        return Study._of(untrained)
    return carry_out(request).study


def preview(request: Request) -> StoredStudy | None:
    """Print the estimate or the plan if one is asked for, and then return the untrained study."""
    if request.estimate:
        return estimating.estimate(request, request.details)
    if request.dry_run or request.details:
        return planning.dry_run(request, request.details)
    return None


class Finished(NamedTuple):
    """A study after training, with what the command needs in order to report it."""

    study: Study
    failed: list[Run]
    rule: str | None  # if it was asked for, and is not the study's own
    leading: bool = True  # of several hosts, only one has the results


class Scratch:
    """A temporary folder that goes, with no warning, when this does."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="datjax-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


def carry_out(request: Request) -> Finished:
    """Train the runs that the study lacks, and read its results."""
    plan, folder, scratch = request.plan, request.folder, None
    if folder is None:
        scratch = Scratch()
        folder = scratch.folder / "study"
    with connected(request.hosts) if request.hosts else contextlib.nullcontext(True) as leading:
        failed = run_study(plan, folder, request.machine, request.began)
    if not leading:
        return Finished(Study._of(planning.untrained(plan, folder)), [], None, leading)

    stored, other_rules = read_study(folder), set()
    for name, asked in plan.spec.datasets.items():
        dataset = stored.spec.datasets[name]
        if asked.rule != dataset.rule:
            other_rules.add(asked.rule)
            log.warning("The saved models of %s stay those of the rule %s.", name, dataset.rule)
        if request.studied not in (None, dataset.fingerprint):
            log.warning("The data %s are not those on which the settings were scored.", name)
    study = Study._of(stored, Made(plan.objects, request.data, scratch))
    return Finished(study, failed, other_rules.pop() if len(other_rules) == 1 else None)
