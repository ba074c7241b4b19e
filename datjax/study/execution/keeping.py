"""Which runs' models stay on disk."""

from pathlib import Path
from typing import Any

from datjax.data.labelled import roles_in
from datjax.inference.saved import SavedModel, without_needless_code, write_model
from datjax.study import records, selection
from datjax.study.execution.jobs import JobBuilder
from datjax.study.execution.rehearsal import rehearse
from datjax.study.history import by_column
from datjax.study.records import MODEL, StoredStudy
from datjax.study.rules import mean_score
from datjax.study.spec import Run, StudySpec
from datjax.training.flatten import to_arrays
from datjax.training.loop import Training
from datjax.training.model_spec import ModelSpec


def keep_model(
    study: Path, builder: JobBuilder, run: Run, model_spec: ModelSpec, training: Training
) -> None:
    if builder.machine.keep == "none" or not training.best:
        return
    dataset = builder.spec.datasets[run.dataset]
    (kept,) = (r for r in training.progress.records if r["step"] == training.progress.best_step)
    origin: dict[str, Any] = {
        "dataset": run.dataset,
        "method": run.method,
        "test_domains": [dataset.domains[env] for env in run.test_envs],
        "draw": run.draw,
        "trial": run.trial,
        "step": training.progress.best_step,
        "rule": dataset.rule,
    }
    skill = "r2" if model_spec.quantities else "accuracy"  # for the guards of adapting
    origin[skill] = mean_score(kept, run.train_envs(dataset), "out", skill)
    if training.job.settings.rehearse:
        if builder.machine.keep != "all":  # or else it has just been saved
            training.save_pause()  # so that a stop in the rehearsal loses none of the run
        origin["rehearsal"] = rehearse(builder, run)
    frozen = {"backbone": model_spec.pretrained()} if model_spec.feature_scaling else {}
    history = by_column(training.progress.records, dataset.domains)
    arrays = training.best | to_arrays(frozen) | builder.summary(run, model_spec.preprocessing)
    roles = roles_in(dataset.options)
    model = SavedModel(model_spec, arrays, origin, builder.labels(run), history, roles)
    write_model(study / run.name / MODEL, without_needless_code(model))


def discard_beaten(study: Path, spec: StudySpec, run: Run) -> None:
    """Deletes the models of the draws that have lost, unless they were trained to be kept."""
    numbers = {other.draw for other in spec.runs if other.method == run.method}
    draws = (run.model_copy(update={"draw": number}) for number in numbers)
    kept = [draw for draw in draws if (study / draw.name / MODEL).exists()]
    if len(kept) < 2:
        return
    dataset = spec.datasets[run.dataset]
    needed = kept + [pair for draw in kept for pair in draw.chosen_by_runs(dataset)]
    results = [records.read_result(study, other) for other in needed]
    winners = [chosen.result for chosen in selection.select(StoredStudy(study, spec, results))]
    for result in results:
        if winners and result not in winners and result.outcome.get("keep") == "best":
            (result.folder / MODEL).unlink(missing_ok=True)
