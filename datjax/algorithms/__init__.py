"""The algorithms by name, and what a file with one of your own imports."""

import inspect

from datjax.algorithms import at, dat, erm, irm, uat
from datjax.algorithms.base import (
    Algorithm,
    Batch,
    HParams,
    Output,
    Task,
    TrainState,
    descend,
    forward,
)
from datjax.algorithms.penalised import from_penalty
from datjax.settings import Choice, LogUniform, Uniform, hparam

__all__ = [
    "Algorithm",
    "Batch",
    "Choice",
    "HParams",
    "LogUniform",
    "Output",
    "Task",
    "TrainState",
    "Uniform",
    "descend",
    "forward",
    "from_penalty",
    "hparam",
]

# Command-line name -> the module, and the name of the record in it.
_SOURCES = {
    "erm": (erm, "ERM"),
    "irm": (irm, "IRM"),
    "at": (at, "AT"),
    "uat": (uat, "UAT"),
    "dat": (dat, "DAT"),
}

ALGORITHMS: dict[str, Algorithm] = {name: getattr(*source) for name, source in _SOURCES.items()}


def record_name(name: str) -> str:
    """DomainBed's spelling, for records and run seeds. A user's own algorithm keeps its name."""
    return _SOURCES[name][1] if name in _SOURCES else name


def summary(name: str) -> str:
    """One line on one of `ALGORITHMS`."""
    return (inspect.getdoc(_SOURCES[name][0]) or "").partition("\n")[0]
