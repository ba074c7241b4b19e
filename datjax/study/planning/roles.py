"""Which domains a run trains on, validates on and is tested on."""

from collections.abc import Sequence
from typing import Any

from datjax.data.sources import Source
from datjax.errors import UserError, choose, plain
from datjax.study.spec import Rule
from datjax.terms import option


def roles(
    source: Source, rule: Rule, test: Sequence[str] | None, train: Sequence[str] | None
) -> list[dict[str, Any]]:
    """The fields of `Run` for each way of holding domains out."""
    domains = source.domains
    val_envs = (domains.index(source.validation_domain),) if source.validation_domain else ()
    free = [env for env in range(len(domains)) if env not in val_envs]
    fixed = [domains.index(name) for name in source.test_domains or ()]
    if train:
        tested = _named(source, test or ["each"], fixed, "test domain")
        sources = _named(source, train, [e for e in free if e not in tested], "training domain")
        found = [_single_source(env, free, tested, val_envs) for env in sources]
    else:
        tested = _named(source, test or ["each"], fixed or free, "test domain")
        found = [{"test_envs": (env,), "val_envs": val_envs} for env in tested]
        found = found or [{"test_envs": (), "val_envs": val_envs}]
    if not found:
        raise UserError("Name a domain to train on, or leave out --train-domain.")
    for role in found:
        _check(source, rule, role)
    return found


def _single_source(
    env: int, free: Sequence[int], tested: Sequence[int], val_envs: tuple[int, ...]
) -> dict[str, Any]:
    test_envs = tuple(other for other in tested or free if other != env)
    idle = tuple(other for other in free if other != env and other not in test_envs)
    return {"kind": "single-source", "test_envs": test_envs, "val_envs": val_envs, "idle": idle}


def _named(source: Source, names: Sequence[str], each: Sequence[int], kind: str) -> list[int]:
    """A domain's own name wins over the words `each` and `none`, and may hold a comma."""
    envs: list[int] = []
    for name in names:
        if name not in source.domains and "," in name:
            envs += _named(source, name.split(","), each, kind)
            continue
        name = name if name in source.domains else choose(name, _choices(source), kind)
        if name == source.validation_domain:
            raise UserError(f"{name} is the validation domain of {source.name}, not a {kind}.")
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


def _check(source: Source, rule: Rule, role: dict[str, Any]) -> None:
    others = role["test_envs"] + role["val_envs"] + role.get("idle", ())
    training = len(source.domains) - len(others)
    if training < 1 or (role.get("kind") and not role["test_envs"]):
        raise UserError(
            f"{source.name} has too few domains to hold one out: {', '.join(source.domains)}. "
            f"Add a domain, or pass {option('test_domain', 'none')}."
        )
    needs = {
        "leave-one-out": (training > 1 and role["test_envs"], "a test and two training domains"),
        "oracle": (role["test_envs"], "a test domain"),
        "ood-validation": (role["val_envs"], f"a validation domain, which {source.name} lacks"),
    }
    met, need = needs.get(rule, (True, ""))
    if not met:
        raise UserError(f"The rule {rule} needs {need}. Choose another with --select.")
