"""From a run's roles to its rows: those that it trains on, is chosen by and is scored on."""

from collections.abc import Sequence

import numpy as np

from datjax.data.copies import has_highest_rank
from datjax.data.domains import DomainData
from datjax.data.options import DataOptions
from datjax.data.splits import Split, split_domains
from datjax.data.tabular.domain_columns import TEST
from datjax.errors import UserError
from datjax.study.store.spec import Roles

# What occurs in several roles belongs to the highest of them.
IDLE, TRAINING, VALIDATION, TESTED = range(4)

BECAUSE_OF_GROUPS = (
    "Every group of domain {!r} also has rows in a test or validation domain, so none of it is "
    "left to use. If a group may lie on both sides, leave out --group."
)
BECAUSE_OF_COPIES = (
    "Every example of domain {!r} is a copy of one in a test or validation domain, so none of it "
    "is left to use. Remove the copies, or if they are equal only by chance, pass --keep-copies."
)
BECAUSE_OF_WEIGHTS = "Every row of domain {!r} has a weight of zero. Remove that domain."


def run_splits(
    data: DomainData, roles: Roles, holdout: float, trial: int, options: DataOptions
) -> dict[int, Split]:
    """Split each domain, without the groups and the copies that a higher role holds.

    With a validation domain nothing is held back, and `out` is a sample of what is trained on. An
    official test set is scored whole too.
    """
    official, needed = bool(options.split), not roles.val_envs
    rank, usable = usable_rows(data, roles, options)
    if options.learns_from_all:
        splits = split_domains(data, holdout, trial, needed)
        splits = [Split(*(rows[usable[rows]] for rows in split)) for split in splits]
        _require_rows(data, [split.in_rows for split in splits], BECAUSE_OF_GROUPS)
    else:
        splits = split_domains(data, holdout, trial, needed, usable, rank)

    def of_role(env: int, split: Split) -> Split:
        is_scored = env in roles.val_envs or env in roles.test_envs
        if not (roles.val_envs or (official and is_scored)):
            return split
        whole = np.concatenate([split.out_rows, split.in_rows])
        return Split(whole, whole if is_scored else split.out_rows)

    return {env: of_role(env, split) for env, split in enumerate(splits)}


def _ranks(data: DomainData, roles: Roles, official: bool) -> np.ndarray:
    """Return the role of each row. A final model spares the official test rows as if it tested."""
    rank = np.full(len(data.domains), TRAINING)
    rank[list(roles.idle)], rank[list(roles.val_envs)] = IDLE, VALIDATION
    spared = [env for env in roles.idle if official and data.domains[env] == TEST]
    rank[[*roles.test_envs, *spared]] = TESTED
    return rank[data.domain]


def usable_rows(
    data: DomainData, roles: Roles, options: DataOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's role, and a mask of those with weight that no higher role shares."""
    rank = _ranks(data, roles, official=bool(options.split))
    usable = np.ones(len(rank), bool)

    def require_rows(message: str) -> None:
        left = [rows[usable[rows]] for rows in map(data.rows, range(len(data.domains)))]
        _require_rows(data, left, message)

    if data.weights is not None:
        usable &= data.weights > 0
        require_rows(BECAUSE_OF_WEIGHTS)
    for identities, message in [
        (data.groups if roles.apart else None, BECAUSE_OF_GROUPS),
        (data.digests if options.drops_copies else None, BECAUSE_OF_COPIES),
    ]:
        if identities is not None:
            usable &= has_highest_rank(identities, rank) | (rank == IDLE)
            require_rows(message)
    return rank, usable


def _require_rows(data: DomainData, by_domain: Sequence[np.ndarray], message: str) -> None:
    """Refuse a domain that has no rows left. `message` has a place for its name."""
    for name, rows in zip(data.domains, by_domain, strict=True):
        if not len(rows):
            raise UserError(message.format(name))
