"""What `precision=auto` means in one study: whatever it meant where the study first trained."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from datjax.study.store.spec import Run, StudySpec, read_spec, write_spec
from datjax.support.files import Lock
from datjax.support.former_rules import Former
from datjax.training.precision import WIDE, fastest_precision

FROZEN = " (frozen)"
# Of a network's arithmetic. Parameters, statistics, losses and δ stay in float32.
DTYPES = {"float32": None, "bfloat16": jnp.bfloat16}


def settle(study: Path, runs: Iterable[Run], device: Any) -> StudySpec:
    """Store a precision for each network of `runs` in the study, and return its spec.

    The process that trains does this, since the one that plans may be on a login node.
    """
    with Lock(study / ".lock"):
        spec = read_spec(study)
        one_of_each = {run.draw_key: run for run in runs}.values()
        networks = {name for run in one_of_each for name in _networks(spec.values(run)).values()}
        fastest = {
            name: fastest_precision(device, name.removesuffix(FROZEN), training=FROZEN not in name)
            for name in sorted(networks)
        }
        is_stored = not spec.follows(Former.PRECISION_BY_DEVICE)
        if is_stored and fastest.keys() - spec.auto_precision.keys():
            spec = spec.model_copy(update={"auto_precision": fastest | spec.auto_precision})
            write_spec(study, spec)
    return spec


def settled_precisions(settings: Mapping[str, Any], auto: Mapping[str, str]) -> dict[str, str]:
    """Return what a run's `auto` precisions mean. A backbone follows an explicit `precision`."""
    asked = settings["precision"]
    return {
        setting: auto.get(name, asked) if asked == "auto" else asked
        for setting, name in _networks(settings).items()
        if settings.get(setting) == "auto"
    }


def _networks(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the names of a run's networks, by the setting that holds each one's precision."""
    trained = "mlp" if settings["frozen"] else settings["model"]
    wide = trained == "mlp" and settings["width"] >= WIDE
    backbone = {"backbone_precision": settings["model"] + FROZEN} if settings["frozen"] else {}
    return {"precision": "wide mlp" if wide else trained, **backbone}
