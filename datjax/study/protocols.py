"""The ways of holding domains out. All that differs between them is in `PROTOCOLS`.

A protocol lists the training and test domains of its runs, and says how a report shows them.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from datjax.errors import UserError
from datjax.support.messages import abbreviate_list, flags_to_keywords, option

if TYPE_CHECKING:
    from datjax.study.planning.roles import Domains
    from datjax.study.store.spec import Dataset, Run

log = logging.getLogger(__name__)
MANY = 20  # domains, above which holding out each alone takes long


class Division(NamedTuple):
    """The domains that one run trains on and is tested on, by their numbers."""

    train: Sequence[int]
    test: Sequence[int]


class DomainColumn(NamedTuple):
    """A column of a report's table. They sort by their first field."""

    position: tuple[int, ...]
    named: tuple[int, ...]  # the domains in its title
    envs: tuple[int, ...]  # those that it scores
    sources: tuple[int, ...] = ()  # those trained on, where a table's runs can differ in them


def _one_column(run: Run, dataset: Dataset) -> list[DomainColumn]:
    """Give the run one column, for all its test domains together."""
    sources = run.train_envs(dataset) if run.idle else ()
    return [DomainColumn(run.test_envs, run.test_envs, run.test_envs, sources)]


def _column_of_source(run: Run, dataset: Dataset) -> list[DomainColumn]:
    """Give the run one column, under the domain that it trained on."""
    return [DomainColumn(run.train_envs(dataset), run.train_envs(dataset), run.test_envs)]


def _column_for_each(run: Run, dataset: Dataset) -> list[DomainColumn]:
    """Give each of the run's test domains a column."""
    return [DomainColumn((env,), (env,), (env,), run.train_envs(dataset)) for env in run.test_envs]


def _columns_in_time(run: Run, dataset: Dataset) -> list[DomainColumn]:
    """Give each test domain a column, placed by the number of domains before it."""
    past = run.train_envs(dataset)
    return [DomainColumn((len(past), env), (env,), (env,), past) for env in run.test_envs]


class Protocol(NamedTuple):
    """A way of holding domains out. A run stores its protocol's name as its `kind`."""

    folder_word: str  # in the name of a run's folder, before its test domains
    title: str = ""  # that follows the data set's name in a report
    columns: Callable[[Run, Dataset], list[DomainColumn]] = _one_column
    # Each option that asks for it: its name in messages, whether it was said, and the divisions
    asked_by: Sequence[tuple[str, Callable[[Domains], object], Divide]] = ()
    in_sets: bool = False  # --pool with its training and test domains repeats one of its runs
    by_source: bool = False  # a column is a training domain, and its score is on all the others
    in_time: bool = False  # its tests follow each other, and the first has one training domain
    is_tested: bool = True

    @property
    def column_role(self) -> str:
        """What the domain that heads a column is to a run."""
        if not self.is_tested:
            return "validation"
        return "training" if self.by_source else "test"


Divide = Callable[["Domains"], Iterable[Division]]


def each_held_out(domains: Domains) -> Iterator[Division]:
    """Hold out one domain at a time, or none for a final model."""
    tested = domains.tested(domains.free)
    if len(tested) > MANY:
        advice = (
            f"Holding out each of {len(tested)} domains takes as many runs. With "
            f"{option('folds', 5)}, five runs test them all; and the setting domains_per_step=8 "
            "keeps a step quick."
        )
        log.warning("%s", flags_to_keywords(advice))
    for env in tested:
        yield Division(domains.without([env]), [env])
    if not tested:
        yield Division(domains.without(domains.official_test), [])


def each_as_source(domains: Domains) -> Iterator[Division]:
    """Train on one domain at a time, and test on the others."""
    tested = domains.tested(())
    for env in domains.trained(domains.without(tested)):
        yield Division([env], [other for other in tested or domains.free if other != env])


def _two_sets(domains: Domains) -> Iterator[Division]:
    """Train on some domains and test on others. Either set is by default all that is left."""
    config = domains.config
    if not (config.train_domain or config.test_domain or domains.source.test_domains):
        raise UserError("--pool needs the domains of --train-domain, --test-domain or both.")
    if config.train_domain:
        train = domains.trained(domains.without(domains.tested(())))
        test = domains.tested(domains.without(train))
    else:
        test = domains.tested(domains.free)
        train = domains.without(test)
    if both := [domains.source.domains[env] for env in test if env in train]:
        raise UserError(
            f"{abbreviate_list(both)} cannot be in both --train-domain and --test-domain."
        )
    yield Division(sorted(train), sorted(test))


def _folds(domains: Domains) -> Iterator[Division]:
    """Deal the domains into sets in turn, so that every trial has the same folds."""
    tested, count = sorted(domains.tested(domains.free)), domains.config.folds or 0
    if domains.config.train_domain or count > len(tested):
        raise UserError(
            f"--folds deals the {len(tested)} test domains into at most as many sets, and trains "
            "on all the others. Lower it, and leave out --train-domain."
        )
    for first in range(count):
        test = tested[first::count]
        yield Division(domains.without(test), test)


def _forward(domains: Domains) -> list[Division]:
    """Test each domain after those before it, from the last that is named for another role on."""
    order = domains.in_time()
    earlier = [order[0], *domains.val, *domains.trained(())]
    if not set(earlier) <= set(order):
        raise UserError("--domain-order must name the training and validation domains too.")
    divisions = [
        Division(past, [order[place]])
        for place in range(1 + max(map(order.index, earlier)), len(order))
        if (past := [env for env in order[:place] if env not in domains.val])
    ]
    if not divisions:
        raise UserError(
            f"{domains.source.name} has no later domain to test on. Add one, or pass "
            f"{option('test_domain', 'none')}. With {option('test_domain', 'each')}, models train "
            "on later domains too."
        )
    return divisions


# In the order in which a report shows them.
PROTOCOLS = {
    "held-out": Protocol("test"),
    "pooled": Protocol(
        "pooled-test",
        ", in sets",
        _column_for_each,
        asked_by=[
            ("--pool", lambda domains: domains.config.pool, _two_sets),
            ("--folds", lambda domains: domains.config.folds, _folds),
        ],
        in_sets=True,
    ),
    "forward": Protocol(
        "forward-test",
        ", forward in time",
        _columns_in_time,
        asked_by=[("--test-domain next", lambda domains: domains.goes_forward, _forward)],
        in_sets=True,
        in_time=True,
    ),
    "single-source": Protocol(
        "single-source-test", ", single source", _column_of_source, by_source=True
    ),
    # No run stores this name: a report gives it to the runs of any protocol that test nothing.
    "final": Protocol("", ", final model", is_tested=False),
    # It holds out one more domain than another run, only for a rule that chooses by such runs.
    "pair": Protocol("pair"),
}
