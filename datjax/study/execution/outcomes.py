"""What a finished run notes of its test domains, beside its records."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from datjax.metrics import by_subgroup
from datjax.study.execution.jobs import JobBuilder
from datjax.study.spec import Run
from datjax.training.loop import Job


def facts_of_tests(
    builder: JobBuilder, run: Run, job: Job, logits: Mapping[int, np.ndarray]
) -> dict[str, Any]:
    """By domain: the rows that are scored, and from any `logits` each subgroup's hits and rows."""
    data = builder.data(run)
    rows = {env: job.splits[env].in_rows for env in run.test_envs}
    facts: dict[str, Any] = {"rows": {data.domains[env]: len(own) for env, own in rows.items()}}
    if (groups := data.subgroups) is None:
        return facts

    def counts(env: int) -> dict[str, tuple[int, int]]:
        tallies = by_subgroup(groups[rows[env]], job.target.decode(logits[env]))
        found = zip(data.subgroup_names, *tallies, strict=False)
        return {name: (int(hits), int(size)) for name, hits, size in found if size}

    return facts | {"subgroups": {data.domains[env]: counts(env) for env in rows if env in logits}}
