"""From the domains that a user names to those that each run trains, validates and is tested on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from datjax.data.sources import Source
from datjax.data.tabular.domain_columns import TEST
from datjax.errors import UserError
from datjax.study.planning.chronology import order_in_time
from datjax.study.planning.config import Config
from datjax.study.protocols import PROTOCOLS, Divide, Division, each_as_source, each_held_out
from datjax.study.rules import RULES
from datjax.support.former_rules import Former, FormerRules
from datjax.support.messages import abbreviate_list, option
from datjax.support.names import choose, normalise_name


class Domains(NamedTuple):
    """A data set's domains as the user has named them, for a protocol to divide."""

    source: Source
    config: Config
    former_rules: FormerRules = ()

    @property
    def val(self) -> tuple[int, ...]:
        """The validation domains, which the user or the benchmark names."""
        asked = self.config.val_domain
        names = asked or filter(None, [self.source.validation_domain])
        envs = tuple(sorted(_named(self.source, list(names), (), "validation domain")))
        if asked and not envs:
            raise UserError("--val-domain takes the names of domains. Leave it out to have none.")
        return envs

    @property
    def free(self) -> list[int]:
        """The domains that may be trained or tested on."""
        return self.without(())

    def without(self, taken: Sequence[int]) -> list[int]:
        """Return the free domains, apart from `taken`."""
        return sorted(set(range(len(self.source.domains))) - {*self.val, *taken})

    def tested(self, each: Sequence[int]) -> list[int]:
        """Return the test domains. By default they are those that the data fix, or else `each`."""
        fixed = [self.source.domains.index(name) for name in self.source.test_domains or ()]
        return self._in_role(self.config.test_domain, fixed or each, "test domain")

    def trained(self, each: Sequence[int]) -> list[int]:
        """Return the training domains that the user names, which by default are `each`."""
        return self._in_role(self.config.train_domain, each, "training domain")

    @property
    def official_test(self) -> list[int]:
        """The rows that a final model spares, so that it can still be scored on them."""
        is_spared = self.config.split and Former.FINAL_TRAINS_ON_TEST not in self.former_rules
        return [self.source.domains.index(TEST)] if is_spared else []

    @property
    def goes_forward(self) -> bool:
        """Whether the user asks for `next`, and no domain has that name."""
        is_asked = list(map(normalise_name, self.config.test_domain or ())) == ["next"]
        return is_asked and "next" not in map(normalise_name, self.source.domains)

    def in_time(self) -> list[int]:
        """Return the domains from the earliest on."""
        if names := self.config.domain_order:
            return _named(self.source, names, (), "domain")
        return order_in_time(self.source.domains).places

    def doubt_about_order(self) -> str | None:
        """Say so if going forward would rest on a guess, which could train on the future."""
        if not self.goes_forward or self.config.domain_order:
            return None
        if (order := order_in_time(self.source.domains)).is_sure:
            return None
        names = abbreviate_list([self.source.domains[env] for env in order.places], 8)
        return (
            f"The names of the domains do not show their order in time: {names}. Give it with "
            "--domain-order, or for a column of dates pass --period."
        )

    def _in_role(self, names: Sequence[str] | None, each: Sequence[int], role: str) -> list[int]:
        envs, val = _named(self.source, names or ["each"], each, role), self.val
        if clash := [self.source.domains[env] for env in envs if env in val]:
            raise UserError(
                f"{clash[0]} is the validation domain of {self.source.name}, not a {role}."
            )
        return envs


def roles_of_runs(domains: Domains, rule: str) -> list[dict[str, Any]]:
    """Return the fields of `Run` for each way in which the study holds domains out."""
    kind, divide = _protocol(domains)
    protocol, val = PROTOCOLS[kind], domains.val
    if domains.config.domain_order and not protocol.in_time:
        raise UserError(f"--domain-order is for {option('test_domain', 'next')}.")
    divisions = list(divide(domains))
    if domains.config.split:
        _check_official(domains, divisions)
    if protocol.in_time and RULES[rule].uses_pairs:
        divisions = [division for division in divisions if len(division.train) > 1] or divisions
    if not divisions:
        raise UserError("Name a domain to train on, or leave out --train-domain.")
    for division in divisions:
        _check_division(domains, rule, division, protocol.by_source)

    groups_cross = Former.GROUPS_CROSS in domains.former_rules and not (protocol.in_sets or val)
    shared = {
        "kind": kind,
        "val_envs": val,
        "apart": domains.source.has_groups and not groups_cross,
    }
    return [
        shared | {"test_envs": tuple(test), "idle": tuple(domains.without([*train, *test]))}
        for train, test in divisions
    ]


def _protocol(domains: Domains) -> tuple[str, Divide]:
    """Return the name of the protocol that the options ask for, and its way of dividing."""
    asked = {
        flag: (name, divide)
        for name, protocol in PROTOCOLS.items()
        for flag, is_asked, divide in protocol.asked_by
        if is_asked(domains)
    }
    if len(asked) > 1:
        raise UserError(f"Choose one of {' and '.join(asked)}.")
    if asked:
        return next(iter(asked.values()))
    if domains.config.train_domain:
        return "single-source", each_as_source
    return "held-out", each_held_out


def _named(source: Source, names: Sequence[str], each: Sequence[int], role: str) -> list[int]:
    """Return the named domains. A domain's own name wins over `each`, `none` and a comma."""
    envs: list[int] = []
    for name in names:
        if name not in source.domains and "," in name:
            envs += _named(source, name.split(","), each, role)
            continue
        name = name if name in source.domains else choose(name, _choices(source), role)
        if name in source.domains:
            envs.append(source.domains.index(name))
        elif name == "each":
            envs += each
        elif len(names) > 1:
            raise UserError(f"The {role} none cannot stand beside other names.")
    return list(dict.fromkeys(envs))


def _choices(source: Source) -> list[str]:
    """Return the domains' names, and the words `each` and `none` unless domains have them."""
    taken = set(map(normalise_name, source.domains))
    return [*source.domains, *(word for word in ("each", "none") if word not in taken)]


def _check_official(domains: Domains, divisions: Sequence[Division]) -> None:
    """Refuse other test or validation domains, since the official ones may hold their rows."""
    source = domains.source
    tested = {source.domains[env] for division in divisions for env in division.test}
    has_own_validation = domains.config.val_domain and source.validation_domain
    if tested - set(source.test_domains or ()) or has_own_validation:
        raise UserError(
            "--split decides which rows validate and test. Leave out --test-domain and "
            "--val-domain, or else --split."
        )


def _check_division(domains: Domains, rule: str, division: Division, must_test: bool) -> None:
    """Refuse a division that leaves too few domains to train on, to test on or to choose by."""
    source, (train, test) = domains.source, division
    if not train or (must_test and not test):
        raise UserError(
            f"{source.name} has too few domains to hold one out: "
            f"{abbreviate_list(source.domains, 20)}. Add a domain, or pass "
            f"{option('test_domain', 'none')}."
        )
    if not RULES[rule].can_choose(len(train), len(domains.val), len(test)):
        needs = RULES[rule].needs.format(data=source.name)
        raise UserError(f"The rule {rule} needs {needs}. Choose another with --select.")
