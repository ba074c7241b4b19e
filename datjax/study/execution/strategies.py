"""What to train next. A strategy is a function of the records, so it resumes with no state."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from datjax.algorithms.record import Algorithm
from datjax.study.execution.workspace import Workspace
from datjax.study.halving import rung_shares, rung_steps, survivors
from datjax.study.results.selection import best_record, prefers_default, search_of
from datjax.study.rules import RULES
from datjax.study.store.records import FINAL, Result
from datjax.study.store.spec import Run
from datjax.support.metrics import METRICS
from datjax.support.settings import declared

END, PRUNE = None, 0  # as goals

Goal = int | None  # the steps to which a run must be brought
Results = Mapping[Run, Result]  # in which a run that failed is not to be tried again


class Strategy(NamedTuple):
    """A way of searching: which runs belong together, and how far each is trained."""

    # The brackets: sets of runs that depend on no others, and are best trained in this order
    brackets: Callable[[Workspace, Sequence[Run]], list[list[Run]]]
    # The stages of one bracket. Each is asked for only if `results` have reached those before it
    stages: Callable[[Workspace, Results], Iterator[dict[Run, Goal]]]

    def next_goals(self, workspace: Workspace, results: Results) -> dict[Run, Goal]:
        """Return the goals that are not yet reached, in the first stage that has any."""
        for stage in self.stages(workspace, results):
            if behind := {run: to for run, to in stage.items() if not reached(results[run], to)}:
                return behind
        return {}


def reached(result: Result, goal: Goal) -> bool:
    """Return whether a run has come as far as `goal`, or can go no further."""
    if goal and result.records and result.records[-1]["step"] + 1 >= goal:
        return True
    if result.status == "pruned":  # more draws can make room for it again
        return goal == PRUNE
    return result.status in (*FINAL, "failed")


def _grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


# Random search: every draw is trained to its end.


def static_settings(algorithm: Algorithm, values: Mapping[str, Any]) -> Hashable:
    """Return those of a run's values that its compiled step does not take as arguments."""
    own = declared(algorithm.hparams)
    return tuple(item for item in values.items() if item[0] not in own or own[item[0]].static)


def by_compiled_step(workspace: Workspace, runs: Sequence[Run]) -> list[list[Run]]:
    """Group runs that differ only in domains and traced settings. Trials can differ in data."""

    def static(run: Run) -> Hashable:
        fixed = static_settings(workspace.resolve(run).algorithm, workspace.spec.values(run))
        return run.dataset, run.trial, run.method, fixed

    keys: dict[Run, Hashable] = {}
    for same_draw in _grouped(runs, lambda run: run.draw_key):
        keys |= dict.fromkeys(same_draw, static(same_draw[0]))
    # The defaults give a first table. After them, runs on the same split share its preprocessing.
    return [
        sorted(group, key=lambda run: (run.draw > 0, run.test_envs))
        for group in _grouped(runs, keys.__getitem__)
    ]


def _pairs_first(workspace: Workspace, results: Results) -> Iterator[dict[Run, Goal]]:
    """Yield the pair runs and then the others, whose best checkpoints can depend on those."""
    for pairs in (True, False):
        yield {run: END for run in results if run.is_pair == pairs}


# Successive halving (Jamieson and Talwalkar, 2016)


def _by_search(workspace: Workspace, runs: Sequence[Run]) -> list[list[Run]]:
    """Group all the study's draws, asked for or not, by the search that they compete in.

    Searches that share pair runs stay together.
    """

    def search(run: Run) -> Hashable:
        shared = RULES[workspace.spec.datasets[run.dataset].rule].uses_pairs or run.is_pair
        return (run.dataset, run.method, run.trial) if shared else search_of(run)

    asked = set(map(search, runs))
    groups = _grouped((run for run in workspace.spec.runs if search(run) in asked), search)
    # Test domains share their draws. Taken in opposite orders, two workers compile different ones.
    return [group[::-1] if number % 2 else group for number, group in enumerate(groups)]


def _rungs(workspace: Workspace, results: Results) -> Iterator[dict[Run, Goal]]:
    """Yield the stages of halving, with each run's pair runs ahead of it.

    Of 20 draws, all take a ninth of their steps, 7 take a third, and 3 take them all.
    """
    alive = [run for run in results if not run.is_pair]
    dataset = workspace.spec.datasets[next(iter(results)).dataset]

    def pairs_of(run: Run) -> list[Run]:
        return [pair for pair in run.chosen_by_runs(dataset) if pair in results]

    def is_yardstick(run: Run) -> bool:
        """Return whether it is a default draw that the others must beat at their end."""
        return run.draw == 0 and prefers_default(workspace.spec, run, workspace.spec.values(run))

    def standing(run: Run, goal: int) -> tuple[float, int]:
        so_far = [record for record in results[run].records if record["step"] < goal]
        best = best_record(dataset.rule, dataset, run, so_far, [results[p] for p in pairs_of(run)])
        lasted = so_far and so_far[-1]["step"] + 1 == goal
        return METRICS[dataset.metric].merit(best[1]) if best and lasted else -math.inf, run.draw

    for share in rung_shares(len({run.draw for run in results})):
        goals, spared = {}, set()
        for run in alive:
            goals[run], may_be_cut = _rung(workspace, run, share)
            if not may_be_cut:
                spared.add(run)
        yield {pair: _rung(workspace, pair, share)[0] for run in alive for pair in pairs_of(run)}
        yield goals
        for search in _grouped((run for run in alive if run not in spared), search_of):
            ranked = sorted(search, key=lambda run: standing(run, goals[run] or 0), reverse=True)
            spared.update(ranked[: survivors(len(ranked))])
        spared.update(filter(is_yardstick, alive))
        needed = {pair for run in spared for pair in (run, *pairs_of(run))}
        yield {cut: PRUNE for run in alive for cut in (run, *pairs_of(run)) if cut not in needed}
        alive = [run for run in alive if run in spared]
    if not RULES[dataset.rule].uses_pairs:  # pair runs that were added for another rule's report
        yield {run: END for run in results if run.is_pair}
    yield {pair: END for run in alive for pair in pairs_of(run)}
    yield dict.fromkeys(alive, END)


def _rung(workspace: Workspace, run: Run, share: float) -> tuple[Goal, bool]:
    """Return the first evaluation after that share of the steps, and whether it may cut the run."""
    resolved = workspace.resolve(run)
    settings = resolved.settings
    goal = rung_steps(settings, share)
    if goal >= settings.steps:
        return END, False
    starts = resolved.algorithm.penalty_starts(resolved.hp)
    return goal, not any(goal <= start < settings.steps for start in starts)


STRATEGIES = {
    "random": Strategy(by_compiled_step, _pairs_first),
    "halving": Strategy(_by_search, _rungs),
}
