"""Domain-wise Adversarial Training, and a benchmark for domains never seen in training."""

import importlib
from typing import TYPE_CHECKING

from datjax.errors import UserError

__all__ = ["Model", "Study", "UserError", "__version__", "fit", "load", "run"]

__version__ = "0.2.0"

# Imported on use, so that `datjax.objectives` and `datjax --help` do not wait for Flax.
_HOMES = {
    "Model": "datjax.api.model",
    "load": "datjax.api.model",
    "fit": "datjax.api.fitting",
    "run": "datjax.api.running",
    "Study": "datjax.api.study",
}

if TYPE_CHECKING:
    from datjax.api.fitting import fit
    from datjax.api.model import Model, load
    from datjax.api.running import run
    from datjax.api.study import Study
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'datjax' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES]
