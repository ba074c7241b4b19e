"""How long workers take over their tasks, when each program is compiled once and then shared."""

import heapq
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from datjax.study.execution.probing import Compilation


class PricedTask(NamedTuple):
    """One sitting, as its seconds and the programs that it needs."""

    seconds: Mapping[str, float]  # by phase
    programs: Mapping[Hashable, Compilation] = {}  # under keys that tasks which share one share


class Schedule(NamedTuple):
    """The outcome of sharing tasks among workers."""

    seconds: Mapping[str, float]  # of the mean worker, by phase; they add up to the wall time
    programs: int  # that are compiled


def schedule(brackets: Sequence[Sequence[PricedTask]], workers: int) -> Schedule:
    """Play the workers through: each takes a bracket of its own, and at the end joins another."""
    unclaimed = deque(deque(bracket) for bracket in brackets if bracket)
    current: list[deque[PricedTask]] = [deque() for _ in range(workers)]
    loaded: list[set[Hashable]] = [set() for _ in range(workers)]
    compiled_at: dict[Hashable, float] = {}
    spent: dict[str, float] = defaultdict(float)
    free_at = [(0.0, worker) for worker in range(workers)]  # a heap
    while unclaimed or any(current):
        began, worker = free_at[0]
        if not current[worker]:
            current[worker] = unclaimed.popleft() if unclaimed else next(filter(None, current))
        task, now = current[worker].popleft(), began
        for key, program in task.programs.items():
            if key not in compiled_at:
                now = compiled_at[key] = now + program.first
            elif key not in loaded[worker]:
                now = max(now + program.cached, compiled_at[key])
            loaded[worker].add(key)
        spent["compiling"] += now - began
        for phase, seconds in task.seconds.items():
            spent[phase] += seconds
        heapq.heapreplace(free_at, (now + sum(task.seconds.values()), worker))
    spent["waiting"] = workers * max(free_at)[0] - sum(spent.values())
    return Schedule({phase: total / workers for phase, total in spent.items()}, len(compiled_at))
