"""Workers as the tasks of a Slurm job array, through submitit."""

import logging
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import submitit

from datjax.errors import UserError
from datjax.study.launch.assignment import Assignment, carry_out
from datjax.study.options import SLURM_WORKERS
from datjax.support.allocator import claim_allocator
from datjax.support.files import replacing
from datjax.support.progress import counting

log = logging.getLogger(__name__)

LOGS = "slurm"
DEFAULTS = {"job_name": "datjax", "time": "60", "requeue": True}
RESERVED = {"array", "nodes", "ntasks", "ntasks_per_node", "output", "error", "wrap"}
MOST_REQUEUES = 1000
LONGEST_PAUSE = 30  # seconds between questions to Slurm
PATIENCE = 15  # minutes for which a busy controller may fail to answer


class JobArray(NamedTuple):
    """A job array. Another cluster may have given its number to another job."""

    number: str
    cluster: str | None

    @property
    def where(self) -> list[str]:
        """The flag that points squeue and scancel to the job's cluster, if it is another."""
        return [f"--clusters={self.cluster}"] if self.cluster else []

    def __str__(self) -> str:
        return f"{self.number} on {self.cluster}" if self.cluster else self.number


class Resumable(submitit.helpers.Checkpointable):
    """A worker as a Slurm task. On SIGUSR2 the engine saves, and submitit requeues the task."""

    def __call__(self, assignment: str) -> None:
        claim_allocator()
        theirs = logging.getLogger("submitit")  # its notes quote a time limit that is not ours
        theirs.setLevel(logging.WARNING)
        theirs.propagate = False
        carry_out(assignment)


class _Executor(submitit.SlurmExecutor):
    """This executor keeps sbatch's answer, which alone says which cluster took the job."""

    answer = ""

    def _get_job_id_from_submission_command(self, string: bytes | str) -> str:  # type: ignore[override]
        self.answer = string if isinstance(string, str) else string.decode()
        return super()._get_job_id_from_submission_command(string)


def read_options(words: Sequence[str], study: Path) -> dict[str, str | bool]:
    """Read sbatch's options, as in `partition=gpu` or `exclusive`. Check that jobs can start."""
    options: dict[str, str | bool] = {}
    for word in words:
        if not (parts := re.fullmatch(r"(?:--)?([a-z][a-z0-9_-]+)(?:=([^\n\r]+))?", word)):
            raise UserError(f"--slurm takes an option of sbatch, such as time=120, not {word!r}.")
        if (name := parts[1].replace("-", "_")) in RESERVED:
            raise UserError(f"datjax sets Slurm's {parts[1]} itself. --workers counts the jobs.")
        options[name] = parts[2] or True
    if re.search(r"[%\\\n'\"]", str(study.absolute())):
        raise UserError("Slurm misreads %, \\ and quotes in a path. Choose another --out.")
    if not all(map(shutil.which, ("sbatch", "srun", "squeue", "scancel"))):
        raise UserError("That launcher needs Slurm's commands on PATH. Run it on a login node.")
    return options


def launch(assignment: Assignment, options: Mapping[str, str | bool]) -> None:
    """Submit the workers and wait for them. On an interruption, they save and stop first."""
    logs, runs = assignment.study / LOGS, assignment.runs
    workers = min(len(runs), assignment.machine.workers or SLURM_WORKERS)
    executor = _Executor(logs, max_num_timeout=MOST_REQUEUES)
    executor.update_parameters(
        additional_parameters={**DEFAULTS, **options},
        array_parallelism=workers,
        stderr_to_stdout=True,
        wckey=None,
    )
    job = _submit(executor, assignment.model_dump_json(), workers)
    try:
        log.info("Slurm job %s has %d workers. Their logs are in %s.", job, workers, logs)
        with counting(assignment.title, len(runs)) as on_runs:
            _wait(job, logs, lambda: on_runs(assignment.ended()))
    except KeyboardInterrupt:
        # submitit ignores SIGTERM, so a job that is only cancelled trains on until it is killed.
        for how in (["--state=RUNNING", "--signal=INT"], []):
            subprocess.run(["scancel", *job.where, "--quiet", *how, job.number])
        _wait(job, logs)
        raise


def _submit(executor: _Executor, assignment: str, workers: int) -> JobArray:
    """Submit one job, or an array of them, in which every task has the same assignment."""
    # submitit's `map_array` would submit through a new executor of its own class.
    if workers > 1:
        executor.parameters["map_count"] = workers
    try:
        submitted = executor.submit(Resumable(), assignment)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the job: {error}") from None
    if workers > 1:
        instructions = submitted.paths.submitted_pickle
        for index in range(workers):
            task = submitit.core.utils.JobPaths(executor.folder, f"{submitted.job_id}_{index}")
            with replacing(task.submitted_pickle) as temporary:
                shutil.copyfile(instructions, temporary)
        instructions.unlink()
    named = re.search(r"job \d+ on cluster (\S+)", executor.answer)
    return JobArray(submitted.job_id, named[1] if named else None)


def _wait(job: JobArray, logs: Path, meanwhile: Callable[[], object] = lambda: None) -> None:
    """Wait until squeue says that the job is gone. Only then can its instructions be deleted."""
    began, failing_since = time.monotonic(), None
    # submitit would ask sacct, which not every cluster has.
    command = ["squeue", *job.where, "--me", "--all", "--noheader", "--format=%F"]
    while True:
        answer = subprocess.run(command, capture_output=True, text=True)
        cause = " ".join(answer.stderr.split()) or f"status {answer.returncode}"
        if answer.returncode == 0:
            failing_since = None
            if job.number not in map(str.strip, answer.stdout.splitlines()):
                break
        elif failing_since is None:
            failing_since = time.monotonic()
            log.warning("squeue fails (%s). Asking again, for up to %d minutes.", cause, PATIENCE)
        elif time.monotonic() - failing_since > 60 * PATIENCE:
            raise ChildProcessError(
                f"squeue has failed for {PATIENCE} minutes ({cause}). Job {job} may still be "
                f"training: follow it with `datjax status {shlex.quote(str(logs.parent))}`"
            )
        meanwhile()
        time.sleep(min(LONGEST_PAUSE, 1 + (time.monotonic() - began) / 20))
    for message in logs.glob(f"{job.number}_*.pkl"):
        message.unlink()
