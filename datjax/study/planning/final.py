"""The choice that a finished study makes for a final model."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from datjax.errors import UserError
from datjax.study.planning.config import Config, parse
from datjax.study.planning.rerun import rerun_config
from datjax.study.results.selection import Chosen, best_checkpoints
from datjax.study.rules import RULES, mean_score
from datjax.study.store.records import Result, StoredStudy
from datjax.study.store.spec import CODE_SETTINGS, Run, StudySpec
from datjax.support.former_rules import OF_THE_MODEL
from datjax.support.messages import option
from datjax.support.metrics import METRICS
from datjax.support.names import choose, normalise_name
from datjax.support.plugins import Object
from datjax.support.settings import Value


class Winner(NamedTuple):
    """The best settings of a study, as one of the runs that had them."""

    result: Result
    score: float  # its mean over the held-out domains
    candidates: int
    better_baselines: dict[str, float]  # their means over the same domains


def best_settings(study: StoredStudy, labels: Sequence[str] | None = None) -> Winner:
    """Choose the method and values with the best mean score over the held-out domains.

    Only those that were tried on every one of these domains compete.
    """
    runs = [run for run in study.spec.runs if run.is_estimate]
    if not runs:
        raise UserError(
            f"{study.folder} holds no domain out, so it has no score to choose by. --from needs a "
            f"study made with {option('test_domain', 'each')}."
        )
    methods = {run.method: study.spec.method(run) for run in runs}
    # An adapted row stands for the method that it adapts, and a baseline has no model.
    trained = {
        label: label
        for label, method in methods.items()
        if not method.derived or method.is_combined
    }
    named = trained | {label: str(m.source) for label, m in methods.items() if m.is_adapted}
    wanted = [named[choose(label, named, "algorithm of this study")] for label in labels or ()]
    shown = [label for label in trained if not methods[label].is_auxiliary]
    runs = [run for run in runs if run.method in (wanted or shown or trained)]
    if len({run.dataset for run in runs}) > 1:
        raise UserError(f"{study.folder} covers several data sets. --from needs a study of one.")

    # Draw 0 is the same in every trial, so its trials are pooled. Other draws differ by trial.
    candidates: dict[str, list[Chosen]] = defaultdict(list)
    tests = [
        {run.test_envs for run in runs if run.method == label} for label in {r.method for r in runs}
    ]
    # Going forward, an algorithm that needs two training domains begins later.
    is_forward = all(run.protocol.in_time for run in runs)
    domains = set.intersection(*tests) if is_forward else set.union(*tests)
    eligible = {run for run in runs if run.test_envs in domains}
    finished = best_checkpoints(study)
    scored = [*finished, *_cut_short(study)]  # a finished run stands for its draw
    for chosen in (chosen for chosen in scored if chosen.result.run in eligible):
        run = chosen.result.run
        drawn = methods[run.method].values(run.draw, run.trial) or chosen.result.hparams
        candidates[json.dumps([run.method, drawn])].append(chosen)
    whole = [
        (statistics.fmean(scores), trials[0].result)
        for trials in candidates.values()
        if {chosen.result.run.test_envs for chosen in trials} == domains
        and trials[0].result.status == "done"
        and (scores := _domain_means(trials))
    ]
    if not whole:
        raise UserError(
            f"{study.folder} has no method that is finished and scored on all its held-out "
            "domains. Its status shows what is missing."
        )
    merit = METRICS[study.spec.datasets[runs[0].dataset].metric].merit
    score, result = max(whole, key=lambda scored: merit(scored[0]))
    baselines = _baseline_means(study, finished, result.run.dataset, domains)
    better = {label: mean for label, mean in baselines.items() if merit(mean) > merit(score)}
    return Winner(result, score, len(whole), better)


def _baseline_means(
    study: StoredStudy, finished: Sequence[Chosen], dataset: str, domains: set[tuple[int, ...]]
) -> dict[str, float]:
    """Return the mean score of each baseline that was tried on all of these test domains."""
    by_label = defaultdict(list)
    for chosen in finished:
        run, method = chosen.result.run, study.spec.method(chosen.result.run)
        is_alike = run.is_estimate and run.dataset == dataset and run.test_envs in domains
        if method.is_baseline and is_alike:
            by_label[run.method].append(chosen)
    return {
        label: statistics.fmean(scores)
        for label, trials in by_label.items()
        if {chosen.result.run.test_envs for chosen in trials} == domains
        and (scores := _domain_means(trials))
    }


def _cut_short(study: StoredStudy) -> Iterator[Chosen]:
    """Yield the last score of each draw that halving cut, as it may have won on other domains."""
    for result in study.results:
        if result.status == "pruned" and result.records:
            last = result.records[-1]
            score = mean_score(last, result.run.test_envs, "in", study.dataset(result).metric)
            yield Chosen(result, last, 0.0, score)


def _domain_means(runs: Sequence[Chosen]) -> list[float]:
    """Return the mean over trials, for each test domain on which the metric is defined."""
    scores = defaultdict(list)
    for chosen in runs:
        if chosen.score is not None:
            scores[chosen.result.run.test_envs].append(chosen.score)
    return [statistics.fmean(trials) for trials in scores.values()]


def check_final(domains: Sequence[str]) -> None:
    """Refuse a domain that is called `none`, which a final model would hold out."""
    if clash := [name for name in domains if normalise_name(name) == "none"]:
        raise UserError(f"To train on all domains, none can be called {clash[0]!r}. Rename it.")


def final_config(study: StoredStudy, result: Result, objects: Sequence[Object] = ()) -> Config:
    """Return the configuration that trains `result`'s method and values on all domains."""
    check_final(study.dataset(result).domains)
    rule = study.dataset(result).rule
    table = rerun_config(study, result, RULES[rule].for_final_model or rule)
    table = {key: value for key, value in table.items() if key not in ("pool", "train_domain")}
    table["test_domain"] = table["set"]["run_seed"] = "none"
    if study.spec.method(result.run).is_combined:
        table = _as_search(table, study.spec, result.run)
    former_rules = study.dataset(result).former_rules
    table["former_rules"] = [former for former in former_rules if former in OF_THE_MODEL] or None
    for name in study.spec.method(result.run).sized(result.run.draw):
        # The final model has more rows, and takes its own.
        table["default" if name in table.get("default", ()) else "set"].pop(name, None)
    held = {code.stored: code.value for code in objects}
    table["algorithm"] = held.get(table["algorithm"], table["algorithm"])
    settings = table["set"]
    for name in CODE_SETTINGS & settings.keys():
        settings[name] = held.get(settings[name], settings[name])
    return parse(Config, table, study.folder)


def _as_search(table: dict[str, Any], spec: StudySpec, run: Run) -> dict[str, Any]:
    """Turn the table of a combined run's default draw into that of the search that it combines."""
    method = spec.method(run)
    source = spec.methods[run.dataset][str(method.source)]
    if code := source.varied & CODE_SETTINGS:
        raise UserError(f"--from cannot repeat a search over {min(code)}. Name the draws again.")
    draws = {
        other.draw
        for other in spec.runs
        if (other.dataset, other.method, other.trial) == (run.dataset, method.source, run.trial)
    }

    def spelt(values: Iterable[Value]) -> list[Value]:
        return ["none" if value is None else value for value in values]

    searches = {
        name: {search.kind: spelt(search.values)}
        for name, values in source.space.items()
        if (search := values.search) and name not in source.follows
    }
    return table | {
        "draws": len(draws) // source.grid_size,
        "strategy": spec.strategy,
        "combine": method.derived,
        "set": {name: value for name, value in table["set"].items() if name not in source.varied},
        "default": {name: table["set"][name] for name in searches},
        "search": searches,
        "grid": {name: spelt(values) for name, values in source.grid.items()},
    }
