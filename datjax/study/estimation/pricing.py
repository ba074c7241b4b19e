"""The seconds and the memory of any sitting, from the timings of the probes that stand for it."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from datjax.study.estimation.probes import seconds_at
from datjax.study.estimation.schedule import PricedTask
from datjax.study.estimation.sittings import Sitting
from datjax.study.execution.learners import learner_of
from datjax.study.execution.probing import Compilation, Timing, evaluations
from datjax.study.execution.step_sizes import Sizes
from datjax.study.execution.strategies import static_settings
from datjax.study.store.spec import Run
from datjax.support.settings import fill


class Prices:
    """The cost of each sitting, as a task for a schedule.

    `probes` gives each run the one or two runs that stand for it, and `timings` has those.
    """

    def __init__(
        self, sizes: Sizes, probes: Mapping[Run, tuple[Run, ...]], timings: Mapping[Run, Timing]
    ) -> None:
        self.sizes, self.spec = sizes, sizes.workspace.spec
        self.probes, self.timings = probes, timings
        # Methods share an evaluation's program, so only the first of their probes has paid for it.
        self._evaluation_programs: dict[Hashable, Compilation] = defaultdict(Compilation)
        for run, timing in timings.items():
            key = self.backbone(run)
            known = self._evaluation_programs[key]
            self._evaluation_programs[key] = max(known, timing.programs.get("evaluation", known))
        self._refresh_inputs: dict[Hashable, tuple] = {}

    def backbone(self, run: Run) -> Hashable:
        """Return a key that is the same for runs of one kind of network on the same inputs."""
        names = "model", "weights", "frozen", "image_size"
        return run.dataset, *map(self.sizes.values(run).get, names)

    def step(self, run: Run) -> float:
        """Return the seconds of one of the run's steps."""
        return self._by_size(run, "step")

    def evaluation(self, run: Run) -> float:
        """Return the seconds of one evaluation, which follow the network and not the batch."""
        probes = self.probes[run]
        timed = [(self.sizes.step(p).network.work, self.timings[p].evaluation) for p in probes]
        return seconds_at(self.sizes.step(run).network.work, timed)

    def further_bytes(self, run: Run) -> float:
        """Return the memory that the run's step needs beyond that of its largest probe."""
        timed = max(self.sizes.step(probe).bytes for probe in self.probes[run])
        return max(0, self.sizes.step(run).bytes - timed)

    def tasks(self, bracket: Sequence[Sitting]) -> list[PricedTask]:
        """Return a task for each of the sittings that a worker takes one after another."""
        splits = [_split(sitting.run) for sitting in bracket]
        return [
            self._task(sitting, is_new_split=split != before)
            for sitting, split, before in zip(bracket, splits, [None, *splits], strict=False)
        ]

    def _task(self, sitting: Sitting, is_new_split: bool) -> PricedTask:
        """Return the sitting's seconds by phase, and the programs that it needs."""
        run, start, stop = sitting
        method = self.spec.method(run)
        seconds = {"saving": self._mean(run, "overhead")}
        if method.derived:
            return PricedTask(seconds | {learner_of(method).phase: self._mean(run, "deriving")})

        settings = self.sizes.workspace.resolve(run).settings
        before = evaluations(start, settings.steps, settings.interval)
        after = evaluations(stop, settings.steps, settings.interval)
        seconds["starting"] = self._mean(run, "new_split") if is_new_split else 0
        seconds["steps"] = (stop - start) * self.step(run) + self._refreshing(sitting)
        seconds["evaluation"] = (after - before) * self.evaluation(run)
        return PricedTask(seconds, self._programs(run))

    def _mean(self, run: Run, part: str) -> float:
        """Return one field of `Timing`, in the mean of the run's probes."""
        return statistics.fmean(getattr(self.timings[probe], part) for probe in self.probes[run])

    def _by_size(self, run: Run, part: str) -> float:
        """Return one field of `Timing`, scaled from the probes' steps to the size of the run's."""
        probes = self.probes[run]
        timed = [(self.sizes.step(p).work, getattr(self.timings[p], part)) for p in probes]
        return seconds_at(self.sizes.step(run).work, timed)

    def _refreshing(self, sitting: Sitting) -> float:
        """Return the seconds of the algorithm's rounds of work between the sitting's steps."""
        (run, start, stop), workspace = sitting, self.sizes.workspace
        algorithm = workspace.resolve(run).algorithm
        if not algorithm.refresh:
            return 0
        key = run.dataset, run.method, run.test_envs, run.idle
        if key not in self._refresh_inputs:
            examples = sum(map(len, workspace.run_data(run).training_rows))
            self._refresh_inputs[key] = workspace.model_spec(run).task_without_features(), examples
        task, examples = self._refresh_inputs[key]
        hp = fill(algorithm.hparams, self.sizes.values(run))
        rounds = {done for done in algorithm.refresh.after(hp) if start < done <= stop}
        calls = len(rounds) * algorithm.refresh.batches(task, hp, examples)
        return calls * self._by_size(run, "refresh")

    def _programs(self, run: Run) -> dict[Hashable, Compilation]:
        """Return the run's three programs, under keys that hold all that shapes each."""
        algorithm = self.sizes.workspace.resolve(run).algorithm
        network = self.sizes.network_key(run)
        static = static_settings(algorithm, self.sizes.values(run))
        domains = len(run.train_envs(self.spec.datasets[run.dataset]))
        timings = [self.timings[probe] for probe in self.probes[run]]
        start = max(timing.programs["start"] for timing in timings)
        # A process's first program also pays for JAX's own start, so the quicker one counts.
        step = min(timing.programs["step"] for timing in timings)
        evaluation = self._evaluation_programs[self.backbone(run)]
        programs = {
            ("start", network, run.method): start,
            ("step", network, run.method, static, domains): step,
            ("evaluation", network, algorithm.predict): evaluation,
        }
        return {
            (key, _split(run) if program.by_split else None): program
            for key, program in programs.items()
        }


def _split(run: Run) -> Hashable:
    """Return a key that is the same for runs with the same training rows."""
    return run.dataset, run.test_envs, run.idle, run.trial
