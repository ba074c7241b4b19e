"""Which domains a run trains on, validates on and is tested on.

A protocol only lists its `Roles`. All that follows, from the rows to the report, reads those.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from datjax.data.sources import Source
from datjax.data.tabular.partitions import TEST
from datjax.errors import UserError, choose, plain
from datjax.former_rules import Former, FormerRules
from datjax.phrases import some
from datjax.study.planning.chronology import order_in_time
from datjax.study.planning.config import Config
from datjax.study.spec import Dataset, Kind, Rule
from datjax.terms import option, spoken

log = logging.getLogger(__name__)
MANY = 20  # domains, above which holding out each alone takes long


class Roles(NamedTuple):
    kind: Kind
    train: Sequence[int]
    test: Sequence[int]


class Domains(NamedTuple):
    source: Source
    config: Config
    val: tuple[int, ...]
    former_rules: FormerRules

    @property
    def free(self) -> list[int]:
        return self.without(())

    def without(self, taken: Sequence[int]) -> list[int]:
        return sorted(set(range(len(self.source.domains))) - {*self.val, *taken})

    def named(self, names: Sequence[str] | None, each: Sequence[int], kind: str) -> list[int]:
        envs = _named(self.source, names or ["each"], each, kind)
        if clash := [self.source.domains[env] for env in envs if env in self.val]:
            raise UserError(
                f"{clash[0]} is the validation domain of {self.source.name}, not a {kind}."
            )
        return envs

    def tested(self, each: Sequence[int]) -> list[int]:
        """By default, those that the data fix, or else `each`."""
        fixed = [self.source.domains.index(name) for name in self.source.test_domains or ()]
        return self.named(self.config.test_domain, fixed or each, "test domain")

    def trained(self, each: Sequence[int]) -> list[int]:
        return self.named(self.config.train_domain, each, "training domain")


def validation_domains(source: Source, config: Config) -> tuple[int, ...]:
    names = config.val_domain or filter(None, [source.validation_domain])
    envs = tuple(sorted(_named(source, list(names), (), "validation domain")))
    if config.val_domain and not envs:
        raise UserError("--val-domain takes the names of domains. Leave it out to have none.")
    return envs


def roles(source: Source, dataset: Dataset, config: Config) -> list[dict[str, Any]]:
    """The fields of `Run` for each way of holding domains out."""
    rule = dataset.rule
    domains = Domains(source, config, validation_domains(source, config), dataset.former_rules)
    asked = {
        _forward: _is_forward(source, config),
        _folds: config.folds,
        _pooled: config.pool,
    }
    protocol, *others = [one for one, said in asked.items() if said] or [_one_at_a_time]
    if others:
        raise UserError(f"Choose one of --pool, --folds and {option('test_domain', 'next')}.")
    if config.domain_order and protocol is not _forward:
        raise UserError(f"--domain-order is for {option('test_domain', 'next')}.")
    found = list(protocol(domains))
    if config.split:
        _check_official(domains, found)
    if protocol is _forward and rule == "leave-one-out":
        found = [role for role in found if len(role.train) > 1] or found
    if not found:
        raise UserError("Name a domain to train on, or leave out --train-domain.")
    for role in found:
        _check(domains, rule, role)
    return [
        {"kind": kind, "test_envs": tuple(test), "val_envs": domains.val}
        | {"idle": tuple(domains.without([*train, *test])), "apart": _is_apart(domains, kind)}
        for kind, train, test in found
    ]


def _is_apart(domains: Domains, kind: Kind) -> bool:
    """Return whether groups are kept out of training where they have rows in a test domain."""
    is_alone = kind in ("held-out", "single-source") and not domains.val
    return domains.source.has_groups and not (
        is_alone and Former.GROUPS_CROSS in domains.former_rules
    )


def _one_at_a_time(domains: Domains) -> Iterator[Roles]:
    if domains.config.train_domain:
        tested = domains.tested(())
        for env in domains.trained(domains.without(tested)):
            yield Roles("single-source", [env], [e for e in tested or domains.free if e != env])
        return
    tested = domains.tested(domains.free)
    if len(tested) > MANY:
        advice = (
            f"Holding out each of {len(tested)} domains takes as many runs. With "
            f"{option('folds', 5)}, five runs test them all; and the setting domains_per_step=8 "
            "keeps a step quick."
        )
        log.warning("%s", spoken(advice))
    for env in tested:
        yield Roles("held-out", domains.without([env]), [env])
    if not tested:  # a final model can still be scored on a user's official test rows
        spares = domains.config.split and Former.FINAL_TRAINS_ON_TEST not in domains.former_rules
        official = [domains.source.domains.index(TEST)] if spares else []
        yield Roles("held-out", domains.without(official), [])


def _pooled(domains: Domains) -> Iterator[Roles]:
    """Either set is by default all that the other leaves."""
    config = domains.config
    if not (config.train_domain or config.test_domain or domains.source.test_domains):
        raise UserError("--pool needs the domains of --train-domain, --test-domain or both.")
    if config.train_domain:
        train = domains.trained(domains.without(domains.tested(())))
        test = domains.tested(domains.without(train))
    else:
        train = domains.without(test := domains.tested(domains.free))
    if both := [domains.source.domains[env] for env in test if env in train]:
        raise UserError(f"{some(both)} cannot be in both --train-domain and --test-domain.")
    yield Roles("pooled", sorted(train), sorted(test))


def _folds(domains: Domains) -> Iterator[Roles]:
    """The domains are dealt in turn, so every trial has the same folds."""
    tested, count = sorted(domains.tested(domains.free)), domains.config.folds or 0
    if domains.config.train_domain or count > len(tested):
        raise UserError(
            f"--folds deals the {len(tested)} test domains into at most as many sets, and trains "
            "on all the others. Lower it, and leave out --train-domain."
        )
    for test in (tested[first::count] for first in range(count)):
        yield Roles("pooled", domains.without(test), test)


def _forward(domains: Domains) -> Iterator[Roles]:
    """The tests begin after any domains that are named for training or validation."""
    source, given = domains.source, domains.config.domain_order
    order = _named(source, given, (), "domain") if given else order_in_time(source.domains).places
    earlier = [order[0], *domains.val, *domains.trained(())]
    if not set(earlier) <= set(order):
        raise UserError("--domain-order must name the training and validation domains too.")
    places = range(1 + max(map(order.index, earlier)), len(order))
    pasts = ([env for env in order[:place] if env not in domains.val] for place in places)
    found = [Roles("forward", past, [order[p]]) for past, p in zip(pasts, places, strict=True)]
    if not any(role.train for role in found):
        raise UserError(f"{domains.source.name} has no later domain to test on.")
    yield from (role for role in found if role.train)


def _is_forward(source: Source, config: Config) -> bool:
    is_asked = list(map(plain, config.test_domain or ())) == ["next"]
    return is_asked and "next" not in map(plain, source.domains)


def doubt_about_order(source: Source, config: Config) -> str | None:
    """Say so if going forward would rest on a guess, which could train a model on the future."""
    if not _is_forward(source, config) or config.domain_order:
        return None
    if (order := order_in_time(source.domains)).is_sure:
        return None
    names = some([source.domains[env] for env in order.places], 8)
    return (
        f"The names of the domains do not show their order in time: {names}. Give it with "
        "--domain-order, or for a column of dates pass --period."
    )


def _named(source: Source, names: Sequence[str], each: Sequence[int], kind: str) -> list[int]:
    """A domain's own name wins over the words `each` and `none`, and may hold a comma."""
    envs: list[int] = []
    for name in names:
        if name not in source.domains and "," in name:
            envs += _named(source, name.split(","), each, kind)
            continue
        name = name if name in source.domains else choose(name, _choices(source), kind)
        if name in source.domains:
            envs.append(source.domains.index(name))
        elif name == "each":
            envs += each
        elif len(names) > 1:
            raise UserError(f"The {kind} none cannot stand beside other names.")
    return list(dict.fromkeys(envs))


def _choices(source: Source) -> list[str]:
    taken = set(map(plain, source.domains))
    return [*source.domains, *(word for word in ("each", "none") if word not in taken)]


def _check_official(domains: Domains, found: Sequence[Roles]) -> None:
    """Its `val` and `test` may hold rows of any domain, so no other can stand in for them."""
    source = domains.source
    tested = {source.domains[env] for role in found for env in role.test}
    if tested - {*(source.test_domains or ())} or (
        domains.config.val_domain and source.validation_domain
    ):
        raise UserError(
            "--split decides which rows validate and test. Leave out --test-domain and "
            "--val-domain, or else --split."
        )


def _check(domains: Domains, rule: Rule, role: Roles) -> None:
    source = domains.source
    if not role.train or (role.kind == "single-source" and not role.test):
        raise UserError(
            f"{source.name} has too few domains to hold one out: {some(source.domains, 20)}. "
            f"Add a domain, or pass {option('test_domain', 'none')}."
        )
    needs = {
        "leave-one-out": (len(role.train) > 1 and role.test, "a test and two training domains"),
        "oracle": (role.test, "a test domain"),
        "ood-validation": (domains.val, f"a validation domain, which {source.name} lacks"),
    }
    met, need = needs.get(rule, (True, ""))
    if not met:
        raise UserError(f"The rule {rule} needs {need}. Choose another with --select.")
