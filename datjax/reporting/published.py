"""The paper's figures, and how a study's protocol departs from the one behind them."""

import functools
import tomllib
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any, NamedTuple

from datjax.errors import plain
from datjax.reporting.scores import AVERAGE, Leaderboard, Row
from datjax.settings import LogUniform
from datjax.study.spec import Method

STEPS = 5000
# What the paper never did, and the values that say so.
PLAIN_TRAINING = {"average": "none", "frozen": False, "grey": False, "balance": "none"}


class Figure(NamedTuple):
    mean: float
    stderr: float | None


class Published(NamedTuple):
    """One row of the paper."""

    source: str
    rule: str
    figures: dict[str, Figure]  # by domain, and AVERAGE
    search: Mapping[str, list[float]]
    settings: Mapping[str, Any]


@functools.cache
def _paper() -> dict[str, Any]:
    file = resources.files("datjax.reporting") / "published.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))


def published(board: Leaderboard, row: Row) -> list[Published]:
    """The paper's rows for `row`: those under the same rule if there are any, each figure once."""
    protocol = _paper()["protocols"].get(board.name)
    if not (protocol and board.dataset.benchmark and row.method) or row.method.derived:
        return []
    if board.metric.lower_is_better:  # the paper's accuracies would only mislead beside these
        return []
    rows = list(_ablations(board, row.method)) or list(_tables(board, row.method))
    rule = board.rule if any(one.rule == board.rule for one in rows) else protocol["rule"]
    by_average: dict[Figure, Published] = {}
    for one in rows:
        if one.rule == rule:
            by_average.setdefault(one.figures[AVERAGE], one)
    return list(by_average.values())


def comparable(board: Leaderboard, one: Published) -> dict[str, Figure]:
    """`one`'s figures by the board's columns. An average over other domains is not among them."""
    figures = dict(one.figures)
    if (domains := _domains(board)) != list(board.columns):
        del figures[AVERAGE]
    elif len(domains) == 1:
        figures[domains[0]] = figures[AVERAGE]
    return figures


def departures(board: Leaderboard, row: Row, one: Published) -> list[str]:
    """How `row` was run otherwise than `one`, as far as its records tell."""
    finished = [result for result in row.average.results if result.status == "done"]
    if not (finished and row.method):
        return []
    pruned = [result for result in row.average.results if result.status == "pruned"]
    hparams = finished[0].hparams
    ours = {
        "rule": board.rule,
        "metric": board.dataset.metric,
        "domains": ", ".join(board.columns),
        "draws": len({result.run.draw for result in finished + pruned}),
        "strategy": "halving" if pruned else "random",
        "trials": max(len(cell.scores) for cell in row.cells),
        "steps": finished[0].records[-1]["step"] + 1,
        **hparams,
    }
    theirs = {
        "rule": one.rule,
        "metric": "accuracy",
        "domains": ", ".join(_domains(board)),
        "draws": _paper()["draws"],
        "strategy": "random",
        "trials": _paper()["trials"],
        **PLAIN_TRAINING,
        **one.settings,
    }
    if ours["steps"] == theirs["steps"] + 1:  # DomainBed counts the step numbered 0 as well
        del ours["steps"]
    found = [
        f"{name} {_spelt(ours[name])} (paper: {_spelt(value)})"
        for name, value in theirs.items()
        if name in ours and _spelt(ours[name]) != _spelt(value)
    ]
    found += [
        f"{name} {row.method.space[name].search or 'not searched'} (paper: log10 {exponents})"
        for name, exponents in one.search.items()
        if name in row.method.space and not _searches(row.method, {name: exponents})
    ]
    return found


def caveat(board: Leaderboard) -> str | None:
    return _paper()["protocols"].get(board.name, {}).get("caveat")


def _domains(board: Leaderboard) -> list[str]:
    """Those that the paper averages over."""
    protocol = _paper()["protocols"][board.name]
    if board.kind == "single-source":
        return protocol.get("training_domains", protocol["domains"])
    return protocol["domains"]


def _tables(board: Leaderboard, method: Method) -> Iterator[Published]:
    for table in _paper()["tables"]:
        rows = {plain(name): text.split() for name, text in table["rows"].items()}
        if table.get("kind", "held-out") != board.kind or plain(method.algorithm) not in rows:
            continue
        texts = rows[plain(method.algorithm)]
        if table.get("dataset") == board.name:
            by_column = dict(zip([*_domains(board), AVERAGE], texts, strict=True))
        elif board.name in table.get("datasets", ()):
            by_column = {AVERAGE: texts[table["datasets"].index(board.name)]}
        else:
            continue
        yield _row(board, method, table, by_column)


def _ablations(board: Leaderboard, method: Method) -> Iterator[Published]:
    if (board.name, board.kind, method.algorithm) != ("nico", "held-out", "dat"):
        return
    norm = method.space["norm"].default if "norm" in method.space else "l2"
    for table in _paper()["ablations"]:
        for row in table["rows"]:
            search = {"eps": row["eps"], "alpha": row["alpha"]}
            if table["norm"] == norm and _searches(method, search):
                found = _row(board, method, table, {AVERAGE: row["figure"]})
                yield found._replace(search=search, settings={**found.settings, "norm": norm})


def _row(
    board: Leaderboard, method: Method, table: Mapping[str, Any], texts: Mapping[str, str]
) -> Published:
    protocol = _paper()["protocols"][board.name]
    steps, search = protocol.get("steps", {}), protocol["search"]
    if board.kind == "single-source":
        steps, search = {}, search | protocol.get("single_source_search", {})
    settings = protocol["settings"] | {"steps": steps.get(method.algorithm, STEPS)}
    if method.algorithm in search:
        settings["norm"] = "l2"
    figures = {
        column: Figure(float(mean), float(stderr) if stderr else None)
        for column, text in texts.items()
        for mean, _, stderr in [text.partition("±")]
        if mean != "?"
    }
    rule = table.get("rule", protocol["rule"])
    return Published(table["name"], rule, figures, search.get(method.algorithm, {}), settings)


def _searches(method: Method, exponents: Mapping[str, list[float]]) -> bool:
    return all(
        name in method.space and method.space[name].search == LogUniform(low, high)
        for name, (low, high) in exponents.items()
    )


def _spelt(value: object) -> str:
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
