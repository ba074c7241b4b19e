"""A run's records as the history that its model keeps."""

import re
from collections.abc import Sequence

from datjax.study.records import Record

# What is the same in every record, and what would make two equal runs' models differ
LEFT_OUT = frozenset({"args", "hparams", "step_time", "mem_gb"})
SCORE = re.compile(r"env(\d+)(_(?:in|out)_.+)")


def by_column(records: Sequence[Record], domains: Sequence[str]) -> dict[str, list[float | None]]:
    """Scores come last, under their domains' names where those are known."""
    keys = {key for record in records for key in record} - LEFT_OUT
    scores = sorted((int(found[1]), found[2]) for found in map(SCORE.fullmatch, keys) if found)
    figures = ["step", "epoch", *sorted(key for key in keys if not SCORE.fullmatch(key))]
    names = {key: key for key in figures}
    for env, rest in scores:
        names[f"env{env}{rest}"] = (domains[env] if domains else f"env{env}") + rest
    return {name: [record.get(key) for record in records] for key, name in names.items()}
