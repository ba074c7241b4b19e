"""Methods that the engine does not train: adapted rows, and scikit-learn's baselines."""

from collections.abc import Mapping, Sequence

from datjax.errors import UserError
from datjax.settings import Range
from datjax.study.options import ADAPTERS
from datjax.study.spec import Method


def with_adapted(trained: Mapping[str, Method], asked: Sequence[str] | None) -> dict[str, Method]:
    """`trained`, each followed by its adapted rows and any runs that those need.

    A method that rehearses adapting gets the row that this is for, unless others are asked for.
    """
    methods: dict[str, Method] = {}

    def add(label: str, method: Method) -> None:
        if label in trained:
            raise UserError(f"A variant cannot be called {label!r}: --adapt needs that name.")
        methods[label] = method

    for label, method in trained.items():
        rehearses = method.space["rehearse"].default is True
        wanted = asked or (["none", "infomax"] if rehearses else ["none"])
        is_centred = method.space.get("centre") == Range(True)
        if set(wanted) != {"centre"} or is_centred:
            methods[label] = method
        for name in (name for name in ADAPTERS if name in wanted):
            source = label
            if name == "centre" and not is_centred:
                add(source := f"{label}-centred", _centred(method, label))
            add(f"{label}+{name}", derived(methods[source], name, source))
    return methods


def derived(method: Method, kind: str, source: str | None = None) -> Method:
    """It has one run for each test domain and trial, whatever the search."""
    return method.model_copy(update={"derived": kind, "source": source, "grid": {}, "follows": {}})


def _centred(method: Method, label: str) -> Method:
    space = method.space | {"centre": Range(True), "rehearse": Range(False)}
    return method.model_copy(update={"space": space, "source": label})
