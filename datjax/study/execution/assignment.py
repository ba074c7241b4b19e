"""A worker in a process of its own. All it needs besides its assignment is the study's folder."""

import os
import signal
import sys
import threading
from pathlib import Path

import pydantic

from datjax.errors import UserError
from datjax.logs import log_to_standard_error
from datjax.plugins import Plugin, is_plugin, read_stored
from datjax.study.execution.machine import Machine
from datjax.study.spec import Run, StudySpec, read_spec


class Assignment(pydantic.BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """The same for all workers. Each takes the next run whose lock is free."""

    study: Path
    machine: Machine
    runs: tuple[Run, ...]
    since: float  # a run that has failed after this time is not tried again


def carry_out(text: str) -> None:
    """Of an `Assignment` as JSON. Exits as the command line does."""
    from datjax.study.execution.jobs import JobBuilder
    from datjax.study.execution.running import train
    from datjax.training.compile_cache import keep_compilations

    log_to_standard_error()
    assignment = Assignment.model_validate_json(text)
    study, machine = assignment.study, assignment.machine
    try:
        keep_compilations(machine.cache_dir)
        spec = read_spec(study)
        builder = JobBuilder(spec, _plugins(study, spec, assignment.runs), machine)
        train(study, builder, assignment.runs, assignment.since, wait=False)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def _plugins(study: Path, spec: StudySpec, runs: tuple[Run, ...]) -> dict[str, Plugin]:
    methods = map(spec.method, runs)
    names = {name for m in methods for name in (m.algorithm, str(m.space["model"].default))}
    return {name: read_stored(name, study) for name in names if is_plugin(name)}


def _stop_with_parent() -> None:
    """Standard input is a pipe from the parent, which closes however the parent ends."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    # The engine holds either signal back until it has saved. The parent does the talking.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if line := sys.stdin.readline():
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        carry_out(line)
