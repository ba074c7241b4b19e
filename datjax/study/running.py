"""The one path from a plan to a finished study, for the command line and for `datjax.fit`."""

import logging
from pathlib import Path

import jax

from datjax.data.cache import default_cache_dir
from datjax.study import growth
from datjax.study.checks import checked
from datjax.study.jobs import Workshop
from datjax.study.machine import Machine
from datjax.study.manifest import Run
from datjax.study.planning import Plan
from datjax.study.records import read_status
from datjax.study.worker import unfinished, work

__all__: list[str] = []

log = logging.getLogger(__name__)


def keep_compilations(machine: Machine) -> None:
    """Turns on JAX's persistent cache for this process, unless the user has placed it already."""
    if jax.config.jax_compilation_cache_dir is None:
        folder = (machine.cache_dir or default_cache_dir()) / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def run_study(plan: Plan, folder: Path, machine: Machine) -> list[Run]:
    """Trains what is missing in `folder`, and returns the runs that failed."""
    known = growth.grown(folder, plan.manifest)  # a changed setting is refused before data are read
    located = plan.manifest.model_copy(update={"data_dir": known.data_dir})
    workshop = Workshop(located, plan.plugins, machine, plan.sources)
    asked = checked(plan, workshop)
    workshop.manifest = growth.open_study(folder, asked, plan.plugins)

    missing = len(unfinished(folder, asked.runs))
    log.info(
        "%d of %d runs to train on %s, in %s", missing, len(asked.runs), workshop.placement, folder
    )
    # A run's best checkpoint can depend on its pair runs, so those go first.
    for pairs in (True, False):
        if runs := [run for run in asked.runs if (run.kind == "pair") == pairs]:
            work(folder, workshop, runs)
    return [run for run in asked.runs if read_status(folder / run.name)[0] == "failed"]
