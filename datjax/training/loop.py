"""One run from the host's side: calls of the compiled step, evaluations and checkpoints."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from datjax.algorithms.base import HParams, Metrics
from datjax.algorithms.optimiser import Optimiser, filled
from datjax.data.sampling import Sampler, evened_out
from datjax.data.splits import Split
from datjax.data.targets import Target
from datjax.models.forest import Forest, forests_of
from datjax.support.metrics import PROPER_LOSS, chooses_by_loss, weights_of, weights_or_ones
from datjax.support.timing import phase
from datjax.training import checkpoints, evaluation, hosts
from datjax.training.averaging import Segments, shares
from datjax.training.class_bias import with_class_bias
from datjax.training.compiled import call
from datjax.training.flatten import Arrays, branch, by_name, from_arrays, to_arrays
from datjax.training.loader import Loader
from datjax.training.penalties import measure_penalties
from datjax.training.settings import RunSettings
from datjax.training.signals import HeldSignals
from datjax.training.step import Carry, Program, Steps, Weights, advance, refresh, start

Record = dict[str, Any]
STATISTICS_BATCHES = 500  # on which SWAD estimates batch-norm statistics anew
REPORT_EVERY = 2  # seconds for which new records may wait for `on_records`


@dataclass(frozen=True, eq=False)
class Job:
    """A job holds all that decides a run's results."""

    program: Program
    hp: HParams
    settings: RunSettings
    loader: Loader
    sampler: Sampler
    splits: Mapping[int, Split]  # what is scored, by domain
    swad_envs: Sequence[int]  # the domains whose held-back loss SWAD follows
    target: Target
    metric: str = "accuracy"
    positive: int = 1  # the number of the class that the metric looks for, if there are two
    pretrained: Mapping[str, Any] | None = None
    steps_per_call: int | None = None
    optimiser: Optimiser | None = None  # None is plain Adam
    subgroups: np.ndarray | None = None  # of each row: its subgroup's number × classes + its class
    weights: np.ndarray | None = None  # of each row, in its scores
    class_bias: np.ndarray | None = None  # added to the logits of all weights that are scored
    start_seed: int | None = None  # of the first weights, if not the sampler's
    fit_forests: Callable[[], Mapping[int, Any]] = dict  # gives parameters, by the member's number

    @property
    def forests(self) -> dict[int, Forest]:
        """The members of the network that are boosted trees, by their numbers."""
        return forests_of(self.program.task.featurizer)

    def row_weights(self, rows: np.ndarray) -> np.ndarray:
        """Return the weights of these rows, which are 1 unless the data have their own."""
        return weights_or_ones(weights_of(self.weights, rows), len(rows))

    def balanced_weights(self, rows: np.ndarray) -> np.ndarray:
        """Return the weights of these rows, evened out as the run's batches are."""
        by = self.settings.balanced_by(self.loader.examples.y, self.subgroups)
        weights = self.row_weights(rows)
        return weights if by is None else evened_out(weights, by[rows])

    def scores(self, outputs: Iterable[np.ndarray], envs: Iterable[int] = ()) -> evaluation.Scores:
        """Score the network's outputs on the `scored_parts` of these domains, or of all."""
        splits = {env: self.splits[env] for env in envs or self.splits}
        y = self.target.decode_labels(self.loader.examples.y)
        losses = [PROPER_LOSS] if chooses_by_loss(self.settings.select_by_loss, self.metric) else []
        return evaluation.score_splits(
            map(self.target.decode, outputs),
            y,
            splits,
            self.metric,
            self.subgroups,
            losses,
            self.weights,
            self.positive,
        )

    def scored_training_rows(self) -> dict[int, np.ndarray]:
        """Return the rows that an evaluation scores and that are trained on, by domain."""
        trained = np.concatenate(self.sampler.rows)
        rows = {env: split.in_rows for env, split in self.splits.items()}
        return {env: own for env, own in rows.items() if np.isin(own[:1], trained).any()}

    def trivial_scores(self, training_rows: np.ndarray) -> evaluation.Scores:
        """Score the model that reads no input, such as the one that names the commonest class."""
        y, weights = self.loader.examples.y[training_rows], weights_of(self.weights, training_rows)
        answer = self.target.trivial(y, weights)
        parts = evaluation.scored_parts(self.splits)
        return self.scores(np.broadcast_to(answer, (len(rows), len(answer))) for rows in parts)


@dataclass(frozen=True)
class Hooks:
    """Hooks are how a run reaches its surroundings."""

    # The weights of the record with the highest rank are kept; ties go to the earliest.
    rank: Callable[[Record], float | None] = lambda record: None
    on_step: Callable[[int], object] = lambda done: None
    on_records: Callable[[list[Record], int], object] = lambda records, new: None
    checkpoints: Path | None = None
    checkpoint_every: float = math.inf  # seconds
    # It follows every call, of steps, of an evaluation or of a refresh, with the steps done.
    on_call: Callable[[int], object] = lambda done: None


class Diverged(Exception):
    """A run's loss or predictions have stopped being finite."""

    def __init__(self, step: int, what: str) -> None:
        super().__init__(f"{what} is not finite")
        self.step = step


@dataclass
class Progress:
    """This is the part of a run's state that is not arrays."""

    done: int = 0  # steps
    evaluated: int = 0  # the value of `done` at the last evaluation
    refreshed: int = 0  # and at the algorithm's last work between steps
    totals: dict[str, float] = field(default_factory=dict)  # of metrics, since that evaluation
    stepping_seconds: float = 0.0  # likewise
    records: list[Record] = field(default_factory=list)
    best_rank: float | None = None
    best_step: int | None = None


class Training:
    """This is a run in progress. It takes up where its newest checkpoint left off."""

    def __init__(self, job: Job, hooks: Hooks) -> None:
        self.job, self.hooks, self.placement = job, hooks, job.program.placement
        self.hp = self.placement.put(jax.tree.map(np.asarray, job.hp))
        self.table = job.loader.table(self.placement)
        self.carry: Carry
        seed = np.uint32(job.sampler.seed)
        optimiser = jax.tree.map(np.asarray, job.optimiser)
        start_seed = None if job.start_seed is None else np.uint32(job.start_seed)
        first = job.pretrained, optimiser, start_seed, job.fit_forests()
        self.carry, self.keys = call(start, job.program, self.hp, seed, *first, once=True)
        jax.block_until_ready(self.carry)  # or its time would count as the first step's
        self.length = job.steps_per_call or self.placement.steps_per_call(
            job.settings.interval, self.carry.state.params
        )
        self.progress, self.segments = Progress(), Segments(job.settings.swad_tolerance)
        self.best: Arrays = {}
        self._best_logits: list[np.ndarray] | None = None  # no checkpoint holds them
        self._unread: list[tuple[range, Metrics]] = []
        self._signals, self._reported = HeldSignals(), 0  # records
        self._saver = checkpoints.BackgroundSaver()
        self._saved_at = self._reported_at = time.monotonic()
        with phase("saving"):
            snapshot = hooks.checkpoints and checkpoints.restore(hooks.checkpoints)
            if parts := hosts.from_leader(list(snapshot or ())):
                self._restore(checkpoints.Snapshot(*parts))

    def run(self, until: int | None = None) -> None:
        """Train to the end, or to the first evaluation after `until` steps."""
        settings, progress = self.job.settings, self.progress
        end = until or settings.steps
        between = self.job.program.algorithm.refresh
        refreshes = set(between.after(self.job.hp)) if between else set()
        with self._signals:
            try:
                while progress.evaluated < end and not self.segments.valley.ended:
                    self._to_next_evaluation(refreshes)
                if settings.average == "swad" and not progress.records:
                    self._record(self._swad_weights(), settings.steps - 1)
            except Diverged:
                self._report()
                raise
            finally:  # the caller may go on to delete the folder, or to give up the run's lock
                with phase("saving"):
                    self._saver.wait()
            self._report()
        # Process 0 cannot evaluate alone later. Weights from before a stop are on every host.
        if hosts.several() and hosts.from_leader(bool(self.best) and self._best_logits is None):
            self.best_logits()

    def _to_next_evaluation(self, refreshes: set[int]) -> None:
        progress = self.progress
        due = self.job.settings.next_evaluation(progress.evaluated)
        with phase("steps"):
            for stop in sorted(done for done in refreshes if progress.refreshed < done <= due):
                self._step_until(stop)
                self._refresh()
            self._step_until(due)
        with phase("evaluation"):
            self._evaluate()

    # Steps

    def _calls(self, steps: range, stream: int = 0) -> Iterator[tuple[range, Any]]:
        """Cut `steps` into parts of the compiled length, and pair each with its batches."""
        parts = [steps[first : first + self.length] for first in range(0, len(steps), self.length)]
        drawn = (self.job.sampler.batches(part, stream) for part in parts)
        batches = (np.resize(rows, (self.length, *rows.shape[1:])) for rows in drawn)
        return zip(parts, self.job.loader.send(batches, self.placement, axis=1), strict=True)

    def _padded_steps(self, part: range) -> np.ndarray:
        """Return the numbers of the steps of a full call that begins where `part` does."""
        return part.start + np.arange(self.length)

    def _advance(
        self, program: Program, carry: Carry, part: range, examples: Any, share: np.ndarray
    ) -> tuple[Carry, Metrics]:
        domains = self.job.sampler.domains(self._padded_steps(part).tolist())
        steps, count = Steps(examples, share.astype(np.float32), domains), np.int32(len(part))
        return call(
            advance, program, self.hp, self.keys.step, self.table, carry, steps, count, donate=(3,)
        )

    def _step_until(self, stop: int) -> None:
        began = time.perf_counter()
        for part, examples in self._calls(range(self.progress.done, stop)):
            share = shares(self.job.settings, self._padded_steps(part))
            self.carry, metrics = self._advance(self.job.program, self.carry, part, examples, share)
            # Reading the call before this one keeps the device busy while the host waits.
            self._read_metrics()
            self._unread.append((part, metrics))
            self.progress.done = part.stop
            self.hooks.on_step(part.stop)
            self._pause()
        self._read_metrics()
        self.progress.stepping_seconds += time.perf_counter() - began

    def _read_metrics(self) -> None:
        """Add the metrics of finished calls to the totals, and raise if the loss is not finite."""
        totals = self.progress.totals
        while self._unread:
            part, metrics = jax.device_get(self._unread.pop())
            finite = np.isfinite(metrics["loss"][: len(part)])
            if not finite.all():
                raise Diverged(part[finite.argmin()], "the loss")
            for name, values in metrics.items():
                for value in values[: len(part)].tolist():
                    totals[name] = totals.get(name, 0.0) + value

    def _refresh(self) -> None:
        """Do the algorithm's work between steps, such as ADA's making of new examples."""
        job, state = self.job, self.carry.state
        assert job.program.algorithm.refresh
        examples = sum(map(len, job.sampler.rows))
        numbers = range(job.program.algorithm.refresh.batches(job.program.task, job.hp, examples))
        batches = (job.sampler.batches([n], stream=1 + self.progress.done)[0] for n in numbers)
        for number, sent in enumerate(job.loader.send(batches, self.placement, axis=0)):
            key, index = self.keys.refresh, np.int32(number)
            state = call(
                refresh, job.program, self.hp, key, self.table, state, sent, index, donate=(3,)
            )
            jax.block_until_ready(state)
            self.hooks.on_call(self.progress.done)
        self.carry, self.progress.refreshed = self.carry._replace(state=state), self.progress.done

    # Evaluation

    def _evaluate(self) -> None:
        """Make a record, or under SWAD end a segment."""
        job, progress = self.job, self.progress
        if job.settings.average == "swad":
            y, held_out = job.loader.examples.y, [job.splits[e].out_rows for e in job.swad_envs]
            evaluator = evaluation.Evaluator(job.program, job.loader, held_out)
            parts = zip(self._logits(evaluator, self.carry.weights), held_out, strict=True)
            losses = [
                job.target.loss(y[rows], logits, weights_of(job.weights, rows))
                for logits, rows in parts
                if len(rows)
            ]
            self.segments.add(to_arrays(self.carry.average), float(np.mean(losses)))
        else:
            self._record(self.carry.average or self.carry.weights, progress.done - 1)
        progress.evaluated = progress.done

    @functools.cached_property
    def _evaluator(self) -> evaluation.Evaluator:
        job = self.job
        return evaluation.Evaluator(job.program, job.loader, evaluation.scored_parts(job.splits))

    def _logits(self, evaluator: evaluation.Evaluator, weights: Weights) -> list[np.ndarray]:
        logits = evaluator.logits(self.hp, weights, self._pause)
        if not all(np.isfinite(part).all() for part in logits):
            raise Diverged(self.progress.done - 1, "a prediction")
        return logits

    def _record(self, weights: Weights, step: int) -> None:
        """Score `weights`, and keep them if their record ranks highest so far."""
        job, progress = self.job, self.progress
        if job.optimiser:  # averaging rounds even the weights that never move
            moving = job.optimiser.moving(weights.params)
            weights = weights._replace(params=filled(moving, self.carry.state.params))
        if job.class_bias is not None:
            weights = weights._replace(params=with_class_bias(weights.params, job.class_bias))
        logits = self._logits(self._evaluator, weights)
        count = progress.done - (progress.records[-1]["step"] + 1 if progress.records else 0)
        means = {n: t / count if math.isfinite(t) else None for n, t in progress.totals.items()}
        record = job.scores(logits) | {
            **means,
            "step": step,
            "epoch": step * job.hp.batch_size / min(map(len, job.sampler.rows)),
            "step_time": progress.stepping_seconds / count,
            "mem_gb": self.placement.peak_gigabytes(),
        }
        if job.settings.watch_penalties:
            rows = job.scored_training_rows()
            record |= measure_penalties(
                job.program, job.loader, self.hp, weights, rows, self._pause
            )
        progress.records.append(record)
        progress.totals, progress.stepping_seconds = {}, 0.0
        rank = self.hooks.rank(record)
        if rank is not None and (progress.best_rank is None or rank > progress.best_rank):
            progress.best_rank, progress.best_step = rank, step
            self.best = to_arrays({**weights._asdict(), "deltas": self._deltas()})
            self._best_logits = logits

    def best_logits(self) -> dict[int, np.ndarray]:
        """Return the logits of the kept weights on each domain's `in` split."""
        if self._best_logits is None:
            weights = Weights(**from_arrays(self.best, self.carry.weights._asdict()))
            weights = self.placement.put(weights)
            self._best_logits = self._evaluator.logits(self.hp, weights, pause=lambda: None)
        return evaluation.of_in_splits(self._best_logits, self.job.splits)

    def _deltas(self) -> Any:
        program = self.job.program
        deltas = program.algorithm.deltas
        return deltas(program.task, self.job.hp, self.carry.state.extra) if deltas else None

    def _swad_weights(self) -> Weights:
        """Return the valley's mean weights, with batch-norm statistics estimated anew for them."""
        mean = from_arrays(self.segments.mean(), self.carry.weights)
        if not self.job.program.task.live_batch_norm:
            return self.placement.put(mean)
        program = dataclasses.replace(self.job.program, learning=False)
        state = jax.tree.map(np.array, self.carry.state).replace(**mean._asdict())
        carry = self.placement.put(Carry(state, jax.tree.map(np.array, mean)))
        batches = range(min(STATISTICS_BATCHES, self.job.settings.steps))
        for part, examples in self._calls(batches, stream=1):
            carry, _ = self._advance(
                program, carry, part, examples, 1 / (1 + self._padded_steps(part))
            )
            jax.block_until_ready(carry)
            self._pause()
        assert carry.average
        return carry.average

    # Records and checkpoints

    def _pause(self) -> None:
        """Report, save or stop, if one is due. The run could resume from here."""
        self.hooks.on_call(self.progress.done)
        if time.monotonic() - self._reported_at > REPORT_EVERY:
            self._report()
        late = time.monotonic() - self._saved_at > self.hooks.checkpoint_every
        stop_signal, due = hosts.largest(max(self._signals.waiting, default=0), late)
        if stop_signal or due:
            # On a CPU the steps would only compete with the save for the cores.
            self.save(in_background=self.placement.accelerated and not stop_signal)
        if stop_signal:
            hosts.meet()
            self._signals.deliver(stop_signal)

    def _report(self) -> None:
        """Pass the records to `on_records`, if any are new."""
        if new := len(self.progress.records) - self._reported:
            with phase("saving"):
                self.hooks.on_records(self.progress.records, new)
        self._reported, self._reported_at = len(self.progress.records), time.monotonic()

    @phase("saving")
    def save(self, in_background: bool = False) -> None:
        """Write a checkpoint with Orbax."""
        self._bring_up_to_date()
        if folder := self.hooks.checkpoints:
            write = self._saver.start if in_background else checkpoints.save
            write(folder, self._snapshot())
        self._saved_at = time.monotonic()

    @phase("saving")
    def save_pause(self) -> None:
        """Write a checkpoint as a single file, which is quicker, for a run that is only paused."""
        self._bring_up_to_date()
        if folder := self.hooks.checkpoints:
            checkpoints.save_pause(folder, self._snapshot())
        self._saved_at = time.monotonic()

    def _bring_up_to_date(self) -> None:
        """Finish what must come before a checkpoint: the metrics, the records and the last save."""
        self._read_metrics()
        self._report()
        self._saver.wait()

    def _snapshot(self) -> checkpoints.Snapshot:
        """Copy what the next steps change. Records and host arrays are never changed in place."""
        segments = self.segments
        arrays = {
            "carry": to_arrays(self.carry),
            "best": self.best,
            "recent": segments.recent,
            "older": segments.older,
        }
        progress = dataclasses.replace(
            self.progress, totals=dict(self.progress.totals), records=list(self.progress.records)
        )
        facts = {"progress": vars(progress), "losses": list(segments.losses)}
        return checkpoints.Snapshot(by_name(arrays), facts)

    def _restore(self, snapshot: checkpoints.Snapshot) -> None:
        arrays, facts = snapshot
        self.carry = self.placement.put(from_arrays(branch(arrays, "carry"), self.carry))
        self.progress, self.best = Progress(**facts["progress"]), branch(arrays, "best")
        segment_count = len({name.partition("/")[0] for name in branch(arrays, "recent")})
        recent = [branch(arrays, f"recent/{number}") for number in range(segment_count)]
        self.segments = Segments(
            self.segments.tolerance, facts["losses"], recent, branch(arrays, "older")
        )
