"""What a study's test domains have in common with its training domains, for the report."""

from collections.abc import Sequence

import numpy as np

from datjax.data.copies import in_several_domains
from datjax.data.domains import DomainData
from datjax.data.options import DataOptions
from datjax.study.execution.rows import TRAINING, usable_rows
from datjax.study.store.spec import Dataset, Overlap, Run
from datjax.support.messages import counted


def find_overlaps(
    data: DomainData, options: DataOptions, dataset: Dataset, runs: Sequence[Run]
) -> tuple[tuple[Overlap, ...], tuple[str, ...]]:
    """Count the test rows that equal a training row, and note any copies that are left out."""
    tested = {run.roles: run for run in runs if run.test_envs and not run.is_pair}
    if not tested:
        return (), ()
    identities = data.identities
    if not (shared := in_several_domains(identities, data.domain)).any():
        return (), ()
    if data.digests is not None and options.drops_copies:
        note = (
            f"There are copies in another domain of {counted(int(shared.sum()), 'example')}. A "
            "model does not train on copies of its test or validation examples."
        )
        return (), (note,)

    overlaps = []
    for roles, run in tested.items():
        rank, usable = usable_rows(data, roles, options)
        is_equal = shared.copy()
        is_equal[shared] = np.isin(
            identities[shared], identities[shared & usable & (rank == TRAINING)]
        )
        counts = np.bincount(data.domain[is_equal], minlength=len(data.domains))
        overlaps += [
            Overlap(test_env=env, train_envs=run.train_envs(dataset), rows=counts[env])
            for env in run.test_envs
            if counts[env]
        ]
    return tuple(overlaps), ()
