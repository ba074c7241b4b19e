"""The settings behind one of the paper's figures, as the planner resolves them.

Algorithms and networks declare their own settings, so importing this module loads JAX.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from datjax.models import MODELS
from datjax.reporting.published import Published, paper, protocol_of
from datjax.reporting.scores import Leaderboard
from datjax.study.planning.config import Config, parse
from datjax.study.planning.plan import plan_study
from datjax.support.settings import Range, Value, declared


class PaperSettings(NamedTuple):
    """Every setting of one algorithm on one data set."""

    ranges: Mapping[str, Range]
    when_absent: Mapping[str, Value]  # each one's value in a study that is older than the setting
    of_network: frozenset[str]  # those that only the paper's network has


def paper_settings(board: Leaderboard, algorithm: str, figure: Published) -> PaperSettings:
    """Plan the study that would repeat `figure`, and return its settings."""
    protocol = protocol_of(board)
    study = {"preset": "paper", "data": board.name, "algorithm": algorithm, "draws": 1, "trials": 1}
    study |= protocol.get("study", {})
    if board.protocol.by_source:
        study |= protocol.get("single_source", {})
    elif len(protocol.get("training_domains", protocol["domains"])) > 1:
        study |= paper()["with_several_training_domains"]
    return _planned(json.dumps([study, figure.changes]))


@functools.cache
def _planned(layers: str) -> PaperSettings:
    """Resolve a study file and the changes to it, which come as JSON so that they can be cached."""
    tables: list[dict[str, Any]] = json.loads(layers)
    study, changes = (parse(Config, table, "published.toml") for table in tables)
    plan, name, algorithm = plan_study(study, changes), tables[0]["data"], tables[0]["algorithm"]
    ranges = plan.spec.methods[name][algorithm].ranges
    of_network = frozenset(declared(MODELS[str(ranges["model"].default)]))
    return PaperSettings(ranges, plan.declared[name, algorithm], of_network)
