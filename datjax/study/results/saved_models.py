"""From a study, a run's folder or a file, to the saved model that a user means."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from datjax.errors import UserError
from datjax.study.options import Wanted
from datjax.study.results.selection import search_of, select
from datjax.study.store import archives
from datjax.study.store.records import (
    FINAL,
    MODEL,
    RECORDS,
    STOPPED,
    StoredStudy,
    read_status,
    read_study,
)
from datjax.study.store.spec import FILE_NAME, Run, StudySpec
from datjax.support.declarations import declared_options
from datjax.support.files import user_path
from datjax.support.messages import in_python, option
from datjax.support.names import choose

log = logging.getLogger(__name__)


def find_models(path: Path, wanted: Wanted, several: bool = False) -> list[Path]:
    """Return the file of the one model that is meant.

    With `several`, return one for each algorithm that is named, or else for every algorithm.
    """
    path = user_path(path)
    archives.check_unpacked(path, "a model")
    if not (path / FILE_NAME).exists():
        file = model_of_run(path) if path.is_dir() else path
        if not file.exists():
            raise UserError(f"There is no study, run or model {path}.")
        if flags := [_flag(name) for name, value in vars(wanted).items() if value is not None]:
            raise UserError(f"{path} is one model, not a study. Leave out {' and '.join(flags)}.")
        return [file]

    study = read_study(path)
    runs = (run for run in study.spec.runs if not run.is_pair and has_model(study.spec, run))
    by_marks: dict[tuple[str, ...], Run] = {}
    for place in dict.fromkeys(map(search_of, runs)):  # two protocols may give the same roles
        by_marks.setdefault(tuple(_marks(study.spec, place).values()), place)
    places = {place: _marks(study.spec, place) for place in by_marks.values()}
    for name, value in vars(wanted).items():
        if value is not None:
            choices = list(dict.fromkeys(marks[name] for marks in places.values()))
            typed = [str(value)]
            if several and name == "algorithm" and value not in choices:
                typed = value.split(",")
            if name == "test_domain" and str(value) not in choices:  # one of several, in any order
                typed = [c for c in choices if {*str(value).split(",")} <= {*c.split(",")}] or typed
            chosen = [choose(choice, choices, name.replace("_", " ")) for choice in typed]
            places = {
                p: marks
                for choice in chosen
                for p, marks in places.items()
                if marks[name] == choice
            }
    if not several:
        places = _without_combined_sources(study.spec, places)
    _check_decided(path, list(places.values()), free=["algorithm"] if several else [])
    return [_selected(study, place) for place in places]


def has_model(spec: StudySpec, run: Run) -> bool:
    """Return whether the run leaves a model's file.

    A baseline is only scored, and a model that is adapted to several domains is several.
    """
    method = spec.method(run)
    return len(run.test_envs) == 1 if method.is_adapted else not method.is_baseline


def _without_combined_sources(
    spec: StudySpec, places: dict[Run, dict[str, str]]
) -> dict[Run, dict[str, str]]:
    """Leave out a final model whose draws were combined, since the combination is what is meant."""
    sources = {spec.method(place).source for place in places if spec.method(place).is_combined}
    return {p: marks for p, marks in places.items() if p.test_envs or p.method not in sources}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _marks(spec: StudySpec, run: Run) -> dict[str, str]:
    """Return what each field of `Wanted` would have to say to mean `run`."""
    dataset = spec.datasets[run.dataset]
    sources = ",".join(dataset.domains[env] for env in run.train_envs(dataset))
    trained = sources if run.protocol.by_source or run.idle else "all"
    tested = ",".join(dataset.domains[env] for env in run.test_envs) or "none"
    marks = run.dataset, run.method, tested, trained, str(run.trial)
    return dict(zip(declared_options(Wanted), marks, strict=True))


def _check_decided(study: Path, places: Sequence[dict[str, str]], free: Sequence[str]) -> None:
    """Refuse models that differ in anything but the `free` fields, and list the choices."""
    lines = [
        f"\n  {option(name, *(map(int, choices) if name == 'trial' else choices))}"
        for name in declared_options(Wanted)
        if name not in free and len(choices := dict.fromkeys(marks[name] for marks in places)) > 1
    ]
    if not lines:
        return
    if not free and all(marks["test_domain"] != "none" for marks in places):
        final = f"datjax run --from {shlex.quote(str(study))} --test-domain none"
        final = 'datjax.run(from_=study, test_domain="none")' if in_python() else final
        lines.append(f"\nEach left a domain out. For a model of all domains: {final}")
    raise UserError(f"{study} holds {len(places)} such models. Choose with:{''.join(lines)}")


def _selected(study: StoredStudy, place: Run) -> Path:
    """Return the model's file of the draw that the study's rule chooses in this search."""
    candidates = [result for result in study.results if search_of(result.run) == place]
    if broken := next((result for result in candidates if "damaged" in result.outcome), None):
        raise UserError(
            f"{broken.folder / broken.outcome['damaged']} is damaged, so no model can be chosen. "
            "Repeat the study's command to train that run again, or name a run's own folder."
        )
    winners = [chosen.result for chosen in select(study) if chosen.result in candidates]
    if not winners:
        raise _absence(candidates[0].folder)
    if pending := sum(candidate.status not in FINAL for candidate in candidates):
        log.warning("%d of this model's %d draws are not finished.", pending, len(candidates))
    return model_of_run(winners[0].folder)


def model_of_run(folder: Path) -> Path:
    """Return the model's file in a run's folder, or say why there is none."""
    if (folder / MODEL).exists():
        return folder / MODEL
    if any((folder / name).exists() for name in (RECORDS, STOPPED)):
        raise _absence(folder)
    raise UserError(f"{folder} is no study and no run: it has neither {FILE_NAME} nor {MODEL}.")


def _absence(folder: Path) -> UserError:
    """Return the error that says why a run has no model."""
    status, outcome = read_status(folder)
    if "cause" in outcome:
        return UserError(f"There is no model: the run {folder.name} {status}: {outcome['cause']}.")
    if status == "pruned":
        return UserError(f"There is no model: halving stopped the run {folder.name} early.")
    if status != "done":
        return UserError(f"There is no model yet: the run {folder.name} is {status}.")
    reasons = {
        "none": f"It was trained with {option('keep', 'none')}.",
        "best": f"{option('keep', 'best')}, the default, deletes the models of beaten draws.",
    }
    return UserError(
        f"The run {folder} has no {MODEL}. {reasons.get(outcome.get('keep', ''), 'It was lost.')} "
        f"To train it again, repeat the study with {option('keep', 'all')}."
    )
