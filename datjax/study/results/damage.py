"""Finished runs whose model is damaged or gone. Scores do not need it, so reports do not look."""

import dataclasses

import safetensors

from datjax.study.options import Keep
from datjax.study.results.saved_models import has_model
from datjax.study.results.selection import best_checkpoints, search_of, select
from datjax.study.store.records import MODEL, Result, StoredStudy, damaged
from datjax.study.store.spec import StudySpec
from datjax.support.files import is_altered


def with_models_checked(study: StoredStudy) -> StoredStudy:
    """Return the study with each run whose model is damaged marked as failed."""
    results = [
        dataclasses.replace(result, status="failed", outcome=damaged(MODEL))
        if result.status == "done" and _has_damaged_model(result)
        else result
        for result in study.results
    ]
    return dataclasses.replace(study, results=results)


def to_train_again(study: StoredStudy, keep: Keep, asked: StudySpec) -> dict[Result, str]:
    """Return the finished runs whose model is "damaged", or "missing" though it is wanted.

    Beside those that `keep` wants, a combination that is `asked` for wants those of all draws.
    """
    # While one of its draws is damaged, a search's best may only seem so.
    unsure = {search_of(result.run) for result in study.results if "damaged" in result.outcome}
    wanted = {"best": select, "all": best_checkpoints}[keep](study) if keep != "none" else []
    runs = set(asked.runs)
    wanted += [
        chosen
        for chosen in best_checkpoints(study)
        if chosen.result.run in runs and asked.is_combined_from(chosen.result.run)
    ]
    missing = {
        result: "missing"
        for result in (chosen.result for chosen in wanted)
        if has_model(study.spec, result.run) and not (result.folder / MODEL).exists()
        if keep == "all" or search_of(result.run) not in unsure
    }
    done = (result for result in study.results if result.status == "done")
    return missing | dict.fromkeys(filter(_has_damaged_model, done), "damaged")


def _has_damaged_model(result: Result) -> bool:
    if not (file := result.folder / MODEL).exists():
        return False
    try:
        with safetensors.safe_open(file, "numpy"):  # which finds a cut even without a checksum
            return is_altered(file.read_bytes())
    except safetensors.SafetensorError:
        return True
