"""The choice that a finished study makes for a final model."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from datjax.errors import UserError, choose
from datjax.plugins import is_plugin
from datjax.study.config import Config, parse
from datjax.study.records import Result, Study
from datjax.study.rerun import rerun_config
from datjax.study.selection import Chosen, best_checkpoints

__all__: list[str] = []


class Winner(NamedTuple):
    result: Result
    score: float  # its mean over the held-out domains
    candidates: int


def best_settings(study: Study, labels: Sequence[str] | None = None) -> Winner:
    """The method and values with the best mean score, of those tried on every held-out domain."""
    found = [chosen for chosen in best_checkpoints(study) if chosen.score is not None]
    if labels:
        methods = dict.fromkeys(run.method for run in study.manifest.runs)
        wanted = [choose(label, methods, "algorithm of this study") for label in labels]
        found = [chosen for chosen in found if chosen.result.run.method in wanted]
    if len({chosen.result.run.dataset for chosen in found}) > 1:
        raise UserError(f"{study.folder} covers several data sets. --from needs a study of one.")

    # Draw 0 is the same in every trial, so its trials are pooled. Other draws differ by trial.
    candidates: dict[str, list[Chosen]] = defaultdict(list)
    for chosen in (chosen for chosen in found if chosen.result.run.kind == "held-out"):
        candidates[json.dumps([chosen.result.run.method, chosen.result.hparams])].append(chosen)
    scores = [(_by_domain(runs), runs[0].result) for runs in candidates.values()]
    domains = {domain for by_domain, _ in scores for domain in by_domain}
    whole = [(statistics.fmean(s.values()), result) for s, result in scores if set(s) == domains]
    if not whole:
        raise UserError(
            f"{study.folder} has no method that is finished on all its held-out domains. "
            "Run the study to its end first."
        )
    score, result = max(whole, key=lambda scored: scored[0])
    return Winner(result, score, len(whole))


def _by_domain(runs: Sequence[Chosen]) -> dict[tuple[int, ...], float]:
    scores = defaultdict(list)
    for chosen in runs:
        scores[chosen.result.run.test_envs].append(chosen.score or 0.0)
    return {domain: statistics.fmean(found) for domain, found in scores.items()}


def final_config(study: Study, result: Result) -> Config:
    """Trains `result`'s method and values on all domains."""
    rule = study.dataset(result).rule
    # These two rules need a test domain. The oracle's checkpoint is the last.
    rule = {"oracle": "last", "leave-one-out": "training-domain"}.get(rule, rule)  # type: ignore[assignment]
    table = rerun_config(study, result, rule) | {"test_domain": "none"}
    table["set"]["run_seed"] = "none"
    if is_plugin(model := table["set"]["model"]):
        table["set"]["model"] = str(study.folder.resolve() / model)
    return parse(Config, table, study.folder)
