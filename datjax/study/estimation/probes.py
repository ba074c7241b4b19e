"""Which runs are timed, as probes, and how their speeds carry over to draws of other sizes."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from datjax.study.estimation.sittings import Sitting
from datjax.study.execution.step_sizes import Sizes
from datjax.study.store.spec import Run
from datjax.support.settings import declared

MOST_KINDS = 3  # of one method's steps that are timed apart
NEAR = 1.25  # a size within this ratio of the mean stands for all


def choose_probes(sizes: Sizes, sittings: Sequence[Sitting]) -> dict[Run, tuple[Run, ...]]:
    """Return, for each run, the one or two runs whose timings it goes by.

    A step's time is close to linear in its size, so the sizes next to the mean give the total.
    """
    steps: dict[Run, int] = defaultdict(int)
    by_method = defaultdict(list)
    for run, start, stop in sittings:
        steps[run] += max(1, stop - start)
    for run in steps:
        by_method[run.dataset, run.method].append(run)
    probes: dict[Run, tuple[Run, ...]] = {}
    for runs in by_method.values():
        for alike in _by_kind(sizes, runs):
            work = {run: sizes.step(run).work for run in alike}
            probes |= dict.fromkeys(alike, _around_the_mean(work, steps))
    return probes


def _by_kind(sizes: Sizes, runs: Sequence[Run]) -> list[list[Run]]:
    """Group one method's runs by network, and by such settings as an attack's steps if few."""
    own = declared(sizes.workspace.resolve(runs[0]).algorithm.hparams)
    static = [name for name, setting in own.items() if setting.static and name != "batch_size"]

    def grouped(names: Sequence[str]) -> list[list[Run]]:
        groups: dict[Hashable, list[Run]] = defaultdict(list)
        for run in runs:
            groups[tuple(map(sizes.values(run).get, ("model", "frozen", *names)))].append(run)
        return list(groups.values())

    finely = grouped(static)
    return finely if len(finely) <= MOST_KINDS else grouped(())


def _around_the_mean(work: Mapping[Run, int], steps: Mapping[Run, int]) -> tuple[Run, ...]:
    """Return a run near the mean size of a step, or else the nearest on each side of it."""
    mean = sum(work[run] * steps[run] for run in work) / sum(steps[run] for run in work)

    def distance(run: Run) -> float:
        return abs(math.log(work[run] / mean))

    if distance(nearest := min(work, key=distance)) <= math.log(NEAR):
        return (nearest,)
    smaller = min((run for run in work if work[run] < mean), key=distance)
    return smaller, min((run for run in work if work[run] > mean), key=distance)


def seconds_at(size: float, timed: Sequence[tuple[float, float]]) -> float:
    """Return the seconds for work of `size`, from one or two pairs of a size and its seconds.

    With one size, time is proportional to it. With two it is a line, which noise is not allowed
    to make fall, or rise faster than in proportion.
    """
    (small, quick), (large, slow) = min(timed), max(timed)
    if small == large:
        return size * (quick + slow) / (small + large)
    steepest = (quick + slow) / (small + large)
    slope = min(max(0, (slow - quick) / (large - small)), steepest)
    return (quick + slow) / 2 + slope * (size - (small + large) / 2)
