"""The algorithms by name, and all that one of your own needs."""

import inspect

from datjax.algorithms import (
    ada,
    andmask,
    arm,
    at,
    auto,
    cdann,
    colour_dat,
    coral,
    dann,
    dat,
    dsu,
    ensemble_uat,
    eqrm,
    erm,
    fish,
    fishr,
    groupdro,
    ib_erm,
    ib_irm,
    irm,
    ldat,
    mat,
    mixstyle,
    mixup,
    mldg,
    mmd,
    mtl,
    rsc,
    sagnet,
    sd,
    uat,
    vrex,
    wrm,
)
from datjax.algorithms.base import Batch, HParams, Output, Task, TrainState
from datjax.algorithms.network import bind_network, forward, loss_for
from datjax.algorithms.optimiser import descend
from datjax.algorithms.penalised import from_penalty
from datjax.algorithms.record import Algorithm, init_state, start_state
from datjax.support.settings import Choice, LogUniform, Uniform, hparam

__all__ = [
    "ALGORITHMS",
    "Algorithm",
    "Batch",
    "Choice",
    "HParams",
    "LogUniform",
    "Output",
    "Task",
    "TrainState",
    "Uniform",
    "bind_network",
    "descend",
    "forward",
    "from_penalty",
    "hparam",
    "init_state",
    "loss_for",
    "start_state",
]

# Command-line name -> the module, and the name of the record in it.
_SOURCES = {
    "erm": (erm, "ERM"),
    "irm": (irm, "IRM"),
    "vrex": (vrex, "VREx"),
    "groupdro": (groupdro, "GroupDRO"),
    "arm": (arm, "ARM"),
    "rsc": (rsc, "RSC"),
    "dann": (dann, "DANN"),
    "mmd": (mmd, "MMD"),
    "mtl": (mtl, "MTL"),
    "mldg": (mldg, "MLDG"),
    "sagnet": (sagnet, "SagNet"),
    "coral": (coral, "CORAL"),
    "mixup": (mixup, "Mixup"),
    "wrm": (wrm, "WRM"),
    "ada": (ada, "ADA"),
    "at": (at, "AT"),
    "uat": (uat, "UAT"),
    "dat": (dat, "DAT"),
    "cdann": (cdann, "CDANN"),
    "fish": (fish, "Fish"),
    "fishr": (fishr, "Fishr"),
    "sd": (sd, "SD"),
    "andmask": (andmask, "ANDMask"),
    "eqrm": (eqrm, "EQRM"),
    "ib-erm": (ib_erm, "IB_ERM"),
    "ib-irm": (ib_irm, "IB_IRM"),
    "mat": (mat, "MAT"),
    "ldat": (ldat, "LDAT"),
    "mixstyle": (mixstyle, "MixStyle"),
    "dsu": (dsu, "DSU"),
    "colour-dat": (colour_dat, "ColourDAT"),
    "ensemble-uat": (ensemble_uat, "EnsembleUAT"),
    "auto": (auto, "Auto"),
}

ALGORITHMS: dict[str, Algorithm] = {name: getattr(*source) for name, source in _SOURCES.items()}
"""The built-in algorithms, by the names that `datjax list` shows. Read it; do not add to it."""


def record_name(name: str) -> str:
    """Return DomainBed's spelling, for records and run seeds. A user's algorithm keeps its name."""
    return _SOURCES[name][1] if name in _SOURCES else name


def summary(name: str) -> str:
    """Return the line that describes one of `ALGORITHMS`."""
    return (inspect.getdoc(_SOURCES[name][0]) or "").partition("\n")[0]
