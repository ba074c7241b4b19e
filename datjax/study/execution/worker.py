"""Working through a study's runs. Any number of workers can share one, by the runs' locks alone."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from datjax.study.execution import attempt
from datjax.study.execution.strategies import END, PRUNE, STRATEGIES, Goal, reached
from datjax.study.execution.workspace import Workspace
from datjax.study.store import records
from datjax.study.store.records import FINAL, Result
from datjax.study.store.spec import Run
from datjax.support.timing import phase

log = logging.getLogger(__name__)
GLANCE = 0.2  # seconds; whoever only asks for a run's status holds its lock for less
FULL_AFTER = 2  # runs out of memory, and none trained


class DeviceFull(Exception):
    """Raised to retire a worker whose runs all fail for want of memory."""


class Worker:
    """One process's share of a study: it trains the runs that are needed and free.

    A run that has failed after the time `since` is not tried again, unless for want of memory:
    that may be the fault of another worker's device.
    """

    def __init__(
        self,
        study: Path,
        workspace: Workspace,
        since: float,
        on_end: Callable[[Run], object] = lambda run: None,
    ) -> None:
        self.study, self.workspace, self.since, self.on_end = study, workspace, since, on_end
        self.strategy = STRATEGIES[workspace.spec.strategy]
        self._failed: dict[Run, bool] = {}  # here, and whether for want of memory
        self._has_trained = False

    def work(self, runs: Sequence[Run], wait: bool = True) -> None:
        """Train `runs`. Without `wait`, return even if other workers still train the last ones."""
        brackets = self.strategy.brackets(self.workspace, runs)
        try:
            # At first a worker leaves a bracket to whoever is there, so each compiles other steps.
            for joining in (False, True):
                brackets = [left for left in brackets if not self._advance(left, joining)]
            for bracket in brackets:
                while not self._advance(bracket, joining=True) and self._await(bracket, wait):
                    pass
        except DeviceFull:
            log.warning("A worker's device seems to be full. The others take its runs.")

    def _goals(self, bracket: Sequence[Run]) -> dict[Run, Goal]:
        return self.strategy.next_goals(self.workspace, {run: self._read(run) for run in bracket})

    def _advance(self, bracket: Sequence[Run], joining: bool) -> bool:
        """Do what nobody else is doing, and return whether the bracket is finished."""
        while goals := self._goals(bracket):
            claimed = False
            for run, goal in goals.items():
                if self._claim(run, goal, timeout=0):
                    claimed = True
                elif not joining:
                    return False
            if not claimed:
                return False
        return True

    def _await(self, bracket: Sequence[Run], wait: bool) -> bool:
        """Wait for another worker's run, if told to or if more depends on it.

        Return whether the bracket is worth trying again.
        """
        goals = self._goals(bracket)
        if not wait and all(goal is END and not run.is_pair for run, goal in goals.items()):
            return any(self._claim(run, goal, GLANCE) for run, goal in goals.items())
        for run, goal in list(goals.items())[:1]:
            if wait and not self._claim(run, goal, GLANCE):
                log.info("Waiting for %s, which another process is training.", run.name)
            self._claim(run, goal, timeout=-1)
        return True

    def _claim(self, run: Run, goal: Goal, timeout: float) -> bool:
        """Bring the run to its goal. Return false if another process has it."""
        (folder := self.study / run.name).mkdir(exist_ok=True)
        try:
            with phase("waiting"):
                lock = records.run_lock(folder).acquire(timeout, poll_interval=0.01)
        except filelock.Timeout:
            return False
        with lock:
            if reached(result := self._read(run, own=True), goal):
                return True
            if goal == PRUNE:
                attempt.prune(result)
            elif failure := attempt.train(self.study, self.workspace, run, goal):
                self._failed[run] = failure.out_of_memory
            else:
                self._has_trained = True
        if not goal:
            self.on_end(run)
        if not self._has_trained and sum(self._failed.values()) >= FULL_AFTER:
            self._retire_unless_alone()
        return True

    def _read(self, run: Run, own: bool = False) -> Result:
        """Read a run's result. A failure that is to be tried again counts as an interruption."""
        result = records.read_result(self.study, run, own)
        if result.status != "failed" or run in self._failed:
            return result
        lasting = (
            not result.outcome.get("out_of_memory") and result.outcome.get("time", 0) > self.since
        )
        return result if lasting else dataclasses.replace(result, status="interrupted", records=[])

    def _retire_unless_alone(self) -> None:
        """Stop this worker unless it is the last, since the runs may fit on no device."""
        others = (self.study / run.name for run in self.workspace.spec.runs)
        if any(records.read_status(folder)[0] == "running" for folder in others):
            raise DeviceFull


def unfinished(study: Path, runs: Sequence[Run]) -> list[Run]:
    """Return those of `runs` that have still to be trained, which includes any that failed."""
    return [run for run in runs if records.read_result(study, run).status not in FINAL]
