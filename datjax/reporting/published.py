"""The paper's figures, and which of them may stand beside a study's scores."""

import functools
import tomllib
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any, NamedTuple

from datjax.reporting.scores import AVERAGE, Leaderboard, Row
from datjax.study.store.spec import Method
from datjax.support.names import normalise_name
from datjax.support.settings import LogUniform


class Figure(NamedTuple):
    """A test accuracy in per cent, as the paper prints it."""

    mean: float
    stderr: float | None


class Published(NamedTuple):
    """One row of one of the paper's tables."""

    source: str
    rule: str
    figures: dict[str, Figure]  # by domain, and AVERAGE
    changes: Mapping[str, Any] = {}  # to the paper's usual settings, as a part of a study file


@functools.cache
def paper() -> dict[str, Any]:
    """Return the content of `published.toml`."""
    file = resources.files("datjax.reporting") / "published.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))


def protocol_of(board: Leaderboard) -> dict[str, Any]:
    """Return how the paper trained on the board's data set, or nothing if it did not."""
    return paper()["protocols"].get(board.name, {}) if board.dataset.benchmark else {}


def published(board: Leaderboard, row: Row) -> list[Published]:
    """Return the paper's rows for `row`, each figure once, under the same rule if it has any."""
    protocol = protocol_of(board)
    if not (protocol and row.method) or row.method.derived:
        return []
    if board.metric.lower_is_better:  # the paper's accuracies would only mislead beside these
        return []
    rows = list(_ablations(board, row.method)) or list(_tables(board, row.method))
    rule = (
        board.rule if any(paper_row.rule == board.rule for paper_row in rows) else protocol["rule"]
    )
    by_average: dict[Figure, Published] = {}
    for paper_row in rows:
        if paper_row.rule == rule:
            by_average.setdefault(paper_row.figures[AVERAGE], paper_row)
    return list(by_average.values())


def comparable(board: Leaderboard, paper_row: Published) -> dict[str, Figure]:
    """Return the paper's figures that score the same domains as a column of the board."""
    domains, figures = paper_columns(board), dict(paper_row.figures)
    if len(domains) == 1:
        figures[domains[0]] = figures[AVERAGE]
    alike = [
        column
        for column, run in board.columns.items()
        if [board.dataset.domains[env] for env in run.test_envs] == paper_tests(board, column)
    ]
    if alike == domains == list(board.columns):
        alike.append(AVERAGE)
    return {column: figures[column] for column in alike if column in figures}


def paper_columns(board: Leaderboard) -> list[str]:
    """Return the domains that the paper averages over: those held out, or the single sources."""
    protocol = protocol_of(board)
    if board.protocol.by_source:
        return protocol.get("training_domains", protocol["domains"])
    return protocol["domains"]


def paper_tests(board: Leaderboard, column: str) -> list[str]:
    """Return the domains on which the paper scores the models of one column."""
    if board.protocol.by_source:
        return [domain for domain in protocol_of(board)["domains"] if domain != column]
    return [column]


def _tables(board: Leaderboard, method: Method) -> Iterator[Published]:
    """Yield the method's row from each of the paper's tables that covers the board."""
    for table in paper()["tables"]:
        rows = {normalise_name(name): text.split() for name, text in table["rows"].items()}
        if (
            table.get("kind", "held-out") != board.kind
            or normalise_name(method.algorithm) not in rows
        ):
            continue
        texts = rows[normalise_name(method.algorithm)]
        if table.get("dataset") == board.name:
            by_column = dict(zip([*paper_columns(board), AVERAGE], texts, strict=True))
        elif board.name in table.get("datasets", ()):
            by_column = {AVERAGE: texts[table["datasets"].index(board.name)]}
        else:
            continue
        yield _row(board, table, by_column)


def _ablations(board: Leaderboard, method: Method) -> Iterator[Published]:
    """Yield the row of Table 2 or 3 that searches the same ranges under the same norm."""
    if (board.name, board.kind, method.algorithm) != ("nico", "held-out", "dat"):
        return
    norm = method.space["norm"].default if "norm" in method.space else "l2"
    for table in paper()["ablations"]:
        for row in table["rows"]:
            exponents = {"eps": row["eps"], "alpha": row["alpha"]}
            if table["norm"] == norm and _searches(method, exponents):
                search = {name: {"log10": ends} for name, ends in exponents.items()}
                changes = {"set": {"norm": norm}, "search": search}
                yield _row(board, table, {AVERAGE: row["figure"]})._replace(changes=changes)


def _row(board: Leaderboard, table: Mapping[str, Any], texts: Mapping[str, str]) -> Published:
    """Parse figures such as `75.1±0.3`, and skip those that are `?`."""
    figures = {}
    for column, text in texts.items():
        mean, _, stderr = text.partition("±")
        if mean != "?":
            figures[column] = Figure(float(mean), float(stderr) if stderr else None)
    return Published(table["name"], table.get("rule", protocol_of(board)["rule"]), figures)


def _searches(method: Method, exponents: Mapping[str, list[float]]) -> bool:
    """Return whether the method searches each of these settings between these powers of 10."""
    return all(
        name in method.space and method.space[name].search == LogUniform(low, high)
        for name, (low, high) in exponents.items()
    )
