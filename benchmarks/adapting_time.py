"""The time to adapt a table's model, beside the time to train it. All include compiling.

    python benchmarks/adapting_time.py sites [--only gas heart]

The last domain is held out. The times are of the processor, so other work disturbs them little.
"""

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from held_out_models import markdown, parser_for
from tables import TABLES

import datjax

LABELS = 100


def timed(work: Callable[[], Any]) -> tuple[Any, str]:
    """Returns the work's result and its seconds, with nothing compiled beforehand."""
    jax.clear_caches()
    began = time.process_time()
    return work(), f"{time.process_time() - began:.1f}"


def seconds(name: str, sites: Path) -> list[str]:
    x, y, domains = TABLES[name].read(sites)
    task, new = TABLES[name].task, domains == domains[-1]
    model, training = timed(lambda: datjax.fit(x[~new], y[~new], domains[~new], task=task))
    labels = pd.Series(y[new]).where(np.random.default_rng(0).permutation(new.sum()) < LABELS)
    _, with_labels = timed(lambda: model.adapt(x[new], labels=labels))
    without = timed(lambda: model.adapt(x[new], force=True))[1] if task != "regression" else ""
    return [name, training, with_labels, without]


if __name__ == "__main__":
    given = parser_for(__doc__, ["heart", "gas"]).parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    warnings.simplefilter("ignore")
    datjax.fit(
        np.eye(20), np.arange(20) % 2, np.arange(20) // 10, steps=1
    )  # to import all that it needs
    headings = ["Table", "Training", f"Adapting with {LABELS} labels", "Adapting without labels"]
    print(markdown(headings, [seconds(name, given.sites) for name in given.only]))
