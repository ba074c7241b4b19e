"""The training that a study has left, found by playing its strategy through on made-up scores."""

import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from datjax.study.execution.step_sizes import Sizes
from datjax.study.execution.strategies import PRUNE, STRATEGIES, reached
from datjax.study.store.records import Record, Result
from datjax.study.store.spec import Dataset, Run
from datjax.support.metrics import record_key


class Sitting(NamedTuple):
    """A stretch of a run that one worker trains without a pause. Halving gives a run several."""

    run: Run
    start: int  # steps done before it
    stop: int  # and after it


def sittings_left(
    sizes: Sizes, missing: Sequence[Run], begun: Mapping[Run, Result]
) -> list[list[Sitting]]:
    """Return the sittings that end the `missing` runs, in the brackets that workers take."""
    workspace = sizes.workspace
    brackets = STRATEGIES[workspace.spec.strategy].brackets(workspace, missing)
    return [list(_played(sizes, bracket, begun)) for bracket in brackets]


def _played(sizes: Sizes, bracket: Sequence[Run], begun: Mapping[Run, Result]) -> Iterator[Sitting]:
    """Yield what the strategy asks for, and answer each request as if it had been trained."""
    spec = sizes.workspace.spec
    results = {run: _to_continue(run, begun.get(run)) for run in bracket}
    for stage in STRATEGIES[spec.strategy].stages(sizes.workspace, results):
        for run, goal in stage.items():
            if reached(before := results[run], goal):
                continue
            if goal == PRUNE:
                results[run] = Result(run, Path(), "pruned", before.records)
                continue
            stop = goal or sizes.values(run)["steps"]
            yield Sitting(run, before.records[-1]["step"] + 1 if before.records else 0, stop)
            records = [*before.records, _made_up(run, stop, spec.datasets[run.dataset])]
            results[run] = Result(run, Path(), "interrupted" if goal else "done", records)


def _to_continue(run: Run, result: Result | None) -> Result:
    """Return the run as a worker finds it, for whom a failed run is still to be trained."""
    return result if result and result.status != "failed" else Result(run, Path(), "waiting", [])


def _made_up(run: Run, steps: int, dataset: Dataset) -> Record:
    """Return a record whose scores give each draw the same chance to go on."""
    score, envs = random.Random(run.name).random(), range(len(dataset.domains))
    keys = (record_key(env, side, dataset.metric) for env in envs for side in ("in", "out"))
    return {"step": steps - 1, **dict.fromkeys(keys, score)}
