"""Workers as the tasks of a Slurm job array, through submitit."""

import logging
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import submitit

from datjax.errors import UserError
from datjax.progress import counting
from datjax.study.execution.assignment import Assignment, carry_out
from datjax.study.records import DONE

log = logging.getLogger(__name__)

LOGS = "slurm"
WORKERS = 8
DEFAULTS = {"job_name": "datjax", "time": "60", "requeue": True}
RESERVED = {"array", "nodes", "ntasks", "ntasks_per_node", "output", "error", "wrap"}
MOST_REQUEUES = 1000
LONGEST_PAUSE = 30  # seconds between questions to Slurm


class Resumable(submitit.helpers.Checkpointable):
    """On SIGUSR2 the engine saves, and then submitit's handler requeues the job."""

    def __call__(self, assignment: str) -> None:
        theirs = logging.getLogger("submitit")  # its notes quote a time limit that is not ours
        theirs.setLevel(logging.WARNING)
        theirs.propagate = False
        carry_out(assignment)


def read_options(words: Sequence[str], study: Path) -> dict[str, str | bool]:
    """sbatch's long options, from `partition=gpu` or `exclusive`. Checks that a job can start."""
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
        raise UserError("--launcher slurm needs Slurm's commands on PATH. Run it on a login node.")
    return options


def launch(assignment: Assignment, options: Mapping[str, str | bool]) -> None:
    """Returns when the jobs have left the queue. If it is interrupted, they save and stop first."""
    logs, runs = assignment.study / LOGS, assignment.runs
    workers = min(len(runs), assignment.machine.workers or WORKERS)
    executor = submitit.SlurmExecutor(logs, max_num_timeout=MOST_REQUEUES)
    executor.update_parameters(
        additional_parameters={**DEFAULTS, **options},
        array_parallelism=workers,
        stderr_to_stdout=True,
        wckey=None,
    )
    try:
        jobs = executor.map_array(Resumable(), [assignment.model_dump_json()] * workers)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the job: {error}") from None
    number = jobs[0].job_id.partition("_")[0]
    try:
        log.info("Slurm job %s has %d workers. Their logs are in %s.", number, workers, logs)
        with counting("Runs", len(runs)) as on_runs:
            done = [assignment.study / run.name / DONE for run in runs]
            _wait(number, lambda: on_runs(sum(map(Path.exists, done))))
    except KeyboardInterrupt:
        # submitit ignores SIGTERM, so a job that is only cancelled trains on until it is killed.
        subprocess.run(["scancel", "--quiet", "--state=RUNNING", "--signal=INT", number])
        subprocess.run(["scancel", "--quiet", number])
        _wait(number)
        raise
    finally:
        if not _is_queued(number):
            for message in logs.glob(f"{number}_*.pkl"):
                message.unlink()


def _wait(number: str, meanwhile: Callable[[], object] = lambda: None) -> None:
    began = time.monotonic()
    while _is_queued(number):
        meanwhile()
        time.sleep(min(LONGEST_PAUSE, 1 + (time.monotonic() - began) / 20))


def _is_queued(number: str) -> bool:
    """submitit asks sacct, which not every cluster has. A busy controller may not answer."""
    command = ["squeue", "--me", "--all", "--noheader", "--format=%F"]
    answer = subprocess.run(command, capture_output=True, text=True)
    return answer.returncode != 0 or number in answer.stdout.split()
