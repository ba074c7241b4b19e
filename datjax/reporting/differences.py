"""Whether a method differs from a baseline, trial by trial."""

from collections import Counter
from typing import NamedTuple

from datjax.reporting.scores import Cell, estimate
from datjax.study.store.records import FINAL
from datjax.support.messages import counted


class Difference(NamedTuple):
    """A score minus a baseline's, in their unit, whichever way is better.

    One trial gives no interval.
    """

    mean: float | None
    low: float | None
    high: float | None
    trials: int


def difference(cell: Cell, baseline: Cell) -> Difference:
    """Return the mean difference, with Student's 95% interval, over the trials that both have.

    The trials are paired, since the methods of one trial share its splits.
    """
    shared = sorted(cell.scores.keys() & baseline.scores.keys())
    gaps = {trial: cell.scores[trial] - baseline.scores[trial] for trial in shared}
    mean, stderr, trials = estimate(gaps, ddof=1)
    if mean is None or stderr is None:
        return Difference(mean, None, None, trials)

    from scipy.special import stdtrit

    reach = float(stdtrit(trials - 1, 0.975)) * stderr
    return Difference(mean, mean - reach, mean + reach, trials)


def budget_warning(cell: Cell, baseline: Cell) -> str | None:
    """Warn if the two searches differ in size, since more draws or steps flatter a method."""
    ours, theirs = _budget(cell), _budget(baseline)
    if not (ours and theirs) or ours == theirs:
        return None
    return f"Search budgets differ: {cell.method} had {ours}, and {baseline.method} {theirs}."


def _budget(cell: Cell) -> str | None:
    """Describe the draws and steps behind one choice.

    A draw that diverged was spent. One that has yet to run was not.
    """
    spent = [r for r in cell.results if r.status in FINAL and not r.run.is_pair]
    spent = [result for result in spent if "validation" not in result.outcome]  # not derived
    draws = sorted(Counter((result.run.test_envs, result.run.trial) for result in spent).values())
    steps = [result.records[-1]["step"] + 1 for result in spent if result.status == "done"]
    if not steps:
        return None
    # Weight averaging can stop a run early, so the steps that it was allowed come first.
    allowed = max(result.hparams.get("steps") or 0 for result in spent) or max(steps)
    fewest = f"{draws[0]} to " if draws[0] != draws[-1] else ""
    return f"{fewest}{counted(draws[-1], 'draw')} of {counted(allowed, 'step')}"
