"""The time to adapt a table's model, beside the time to train it. Both include compiling.

python benchmarks/adapting_time.py TABLE LABEL DOMAIN [IGNORED...]

The last domain is held out, and its rows are drawn with replacement to each size.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import pandas as pd

import datjax

SIZES = 10_000, 100_000


def timed(title: str, work: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    jax.clear_caches()
    began = time.perf_counter()
    result = work(*arguments, **options)
    print(f"| {title} | {time.perf_counter() - began:.2f} |")
    return result


def main(table: str, label: str, domain: str, ignored: list[str]) -> None:
    frame = pd.read_csv(table).drop(columns=ignored)
    is_new = frame[domain] == frame[domain].iloc[-1]
    x, known = frame.drop(columns=[label, domain]), frame[~is_new]
    data = x[~is_new], known[label], known[domain]
    datjax.fit(*data, algorithm="erm", steps=1)  # so that no import is counted as training
    print("| Work | Seconds |\n|---|---|")
    model = timed(f"Training ERM on {len(known):,} rows", datjax.fit, *data, algorithm="erm")
    for size in SIZES:
        rows = x[is_new].sample(size, replace=True, random_state=0)
        timed(f"Adapting to {size:,} rows", model.adapt, rows, force=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("table", "label", "domain"):
        parser.add_argument(name)
    parser.add_argument("ignored", nargs="*")
    main(**vars(parser.parse_args()))
