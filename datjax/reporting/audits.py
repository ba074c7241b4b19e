"""Reasons not to take a score at its face value."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from datjax.data.domains import CROSSING_GROUPS, DEEP_IMAGES
from datjax.reporting.scores import (
    Cell,
    Leaderboard,
    ranking_scores,
    trivial_label,
    trivial_score,
    unfinished,
)
from datjax.study.rules import default_rule, mean_score
from datjax.support.former_rules import Former
from datjax.support.messages import abbreviate_list, counted, option
from datjax.support.metrics import METRICS, PER_CENT, Unit, record_key

FEW_ROWS = 20
OF_FEW_ROWS = f"A score on fewer than {FEW_ROWS} rows says little."
# By kind of input, what the former rule learns-from-all-domains lets through
LEAKS = {
    "images": "trained on any copies of test images",
    "text": "trained on any copies of test texts",
    "audio": "trained on any copies of test recordings, at a rate and length from all domains",
}


class Finding(NamedTuple):
    """A reason to doubt a score, with the figures that support it."""

    claim: str
    evidence: str = ""

    def after(self, text: str) -> str:
        """Return `text` followed by the evidence, if there is any."""
        return f"{text} ({self.evidence})" if self.evidence else text

    def __str__(self) -> str:
        return f"{self.after(self.claim)}."


def warnings(board: Leaderboard, cell: Cell) -> list[str]:
    """Return every warning that bears on `cell`. An average has those of its domains."""
    if not cell.parts:
        return [*board_warnings(board), *map(str, findings(board, cell))]
    by_domain = [(part.domain, finding) for part in cell.parts for finding in findings(board, part)]
    inherited = [f"{domain}: {finding}" for domain, finding in by_domain]
    if board.is_wide:
        claims = Counter(finding.claim for _, finding in by_domain)
        inherited = [f"{claim}, on {counted(n, 'domain')}." for claim, n in claims.items()]
    return [*board_warnings(board), *inherited]


def board_warnings(board: Leaderboard) -> list[str]:
    """Return what holds for every score of the board."""
    checks = _random_folds, _shared_groups, _learnt_from_all, _seen_by_the_rule, _unequal_trees
    return [warning for check in checks for warning in check(board)]


def _random_folds(board: Leaderboard) -> list[str]:
    if not (board.dataset.has_random_folds and board.protocol.is_tested):
        return []
    return [
        "The folds are random parts of the same data, so these scores are no estimate for a new "
        "site. For that, name the sites with --domain."
    ]


def _shared_groups(board: Leaderboard) -> list[str]:
    """Warn of groups on both sides of a split, which a study of an earlier release keeps."""
    may_cross = any(run.test_envs and not run.apart for run in board.columns.values())
    if not (may_cross and any(CROSSING_GROUPS in note for note in board.dataset.notes)):
        return []
    return [
        "These models were tested on groups that they trained on, so the scores may be too high. "
        "A new study keeps such groups out of training."
    ]


def _learnt_from_all(board: Leaderboard) -> list[str]:
    """Say what a study of an earlier release took from its test domains, if scores can show it."""
    dataset = board.dataset
    is_tested = any(run.test_envs for run in board.columns.values())
    leaks = [LEAKS[dataset.kind]] if dataset.kind in LEAKS else []
    if any(DEEP_IMAGES in note for note in dataset.notes):
        leaks.append(f"took the range of {DEEP_IMAGES} from all domains")
    if not (is_tested and leaks and Former.LEARNS_FROM_ALL in dataset.former_rules):
        return []
    return [
        f"An earlier release began this study, so its models {', and '.join(leaks)}. A new study "
        "does not."
    ]


def board_notes(board: Leaderboard) -> list[str]:
    """Return what an earlier release took from the test domains without touching the scores."""
    if not board.protocol.is_tested or Former.LEARNS_FROM_ALL not in board.dataset.former_rules:
        return []
    return [
        "An earlier release began this study, so its classes, categories, lengths and default "
        "settings follow all domains, the tested ones too."
    ]


def _seen_by_the_rule(board: Leaderboard) -> list[str]:
    """Warn of what the rule sees where the domains that it reads were not split for it."""
    is_afterthought = board.chosen_by.reads == "test" and board.rule != board.dataset.rule
    results = (chosen.result for row in board.rows for chosen in row.average.chosen)
    if is_afterthought and any(result.hparams.get("score_all_rows") for result in results):
        return [
            f"Here {board.rule} chooses on some of the examples that it reports. To keep them "
            f"apart, run a new study with {option('select', board.rule)}."
        ]
    if not any(run.val_envs for run in board.columns.values()):
        return []
    if not (seen := board.chosen_by.when_unsplit):
        return []
    remedy = option("select", default_rule(has_validation_domain=True))
    return [f"Here {board.rule} chooses on {seen}. Use {remedy}."]


def _unequal_trees(board: Leaderboard) -> list[str]:
    """Warn where a difference between two algorithms is partly one between their models."""
    has_trees = {
        row.label: any(known)
        for row in board.rows
        if (known := [own["trees"] for own in _outcomes(row.average) if "trees" in own])
    }
    if len(set(has_trees.values())) < 2:
        return []
    with_trees, without = (
        abbreviate_list([label for label, has in has_trees.items() if has == wanted])
        for wanted in (True, False)
    )
    return [
        f"Boosted trees are part of the model for {with_trees}, but not for {without}. To compare "
        "the algorithms on equal terms, run a new study with the setting trees=0."
    ]


def _outcomes(cell: Cell) -> list[dict[str, Any]]:
    return [chosen.result.outcome for chosen in cell.chosen]


def findings(board: Leaderboard, cell: Cell) -> list[Finding]:
    """Return the reasons to doubt one method's score on one domain."""
    checks = (
        _learned_nothing,
        _before_the_penalty,
        _below_majority,
        _beats_the_ceiling,
        _few_rows,
        _equal_rows,
        _gaps,
    )
    return [finding for check in checks for finding in check(board, cell)]


def _learned_nothing(board: Leaderboard, cell: Cell) -> Iterator[Finding]:
    """Flag a model that is no better than a trivial one on its training domains.

    Under a reversed cue a coin toss beats every trained model, and a rule can prefer it.
    """
    name = board.metric.audited_by or board.dataset.metric
    merit, unit, no_better = METRICS[name].merit, METRICS[name].unit, []
    for chosen in cell.chosen:
        envs = chosen.result.run.train_envs(board.dataset)
        score = mean_score(chosen.record, envs, "out", name)
        trivial = trivial_score(chosen.result, envs, "out", name)
        if score is None or trivial is None:
            continue
        if merit(score) <= merit(trivial) + unit.margin_at(trivial):
            no_better.append((score, trivial))
    if no_better:
        scores, trivials = zip(*no_better, strict=True)
        label = trivial_label(cell.chosen[0].result, name)
        candidate = {"majority": "the majority class", "mean": "the mean"}.get(label, label)
        which = f"{name} " if board.metric.audited_by else ""
        yield Finding(
            f"The chosen model is no better than {candidate} on its training domains",
            f"{which}{_span(scores, unit)} against {_span(trivials, unit)}"
            + _share(len(no_better), cell),
        )


def _before_the_penalty(board: Leaderboard, cell: Cell) -> Iterator[Finding]:
    """Flag a model that stands under the name of an algorithm whose warm-up it never left."""
    steps = [(c.record["step"], c.result.outcome.get("penalty_start", 0)) for c in cell.chosen]
    if early := [(step, start) for step, start in steps if step < start]:
        yield Finding(
            "The chosen model is from before its penalty started in full",
            "step {:,} against {:,}".format(*early[0]) + _share(len(early), cell),
        )


def _below_majority(board: Leaderboard, cell: Cell) -> Iterator[Finding]:
    """Flag an accuracy that a model without inputs reaches too, with what the runs noted beside."""
    noted = [own for own in ranking_scores(board, cell) if own["auroc"] is not None]
    if not (noted and board.trivial and board.dataset.metric == "accuracy"):
        return
    majority = next(other.mean for other in board.trivial.cells if other.domain == cell.domain)
    if cell.mean is None or majority is None or cell.mean > majority:
        return
    auroc = PER_CENT.scale * statistics.fmean(own["auroc"] for own in noted)
    rarest = [own for own in noted if own["rarest"] == noted[0]["rarest"]]
    hits, rows = (statistics.fmean(own[key] for own in rarest) for key in ("hits", "rows"))
    yield Finding(
        "Always naming the majority class is at least as accurate on the test domain, so compare "
        f"with {option('metric', 'auroc')}",
        f"{PER_CENT.text(cell.mean)} against {PER_CENT.text(majority)}, finding {hits:,.0f} of "
        f"{rows:,.0f} rows of {rarest[0]['rarest']!r}, with an AUROC of {PER_CENT.text(auroc)}",
    )


def _beats_the_ceiling(board: Leaderboard, cell: Cell) -> Iterator[Finding]:
    """Flag a test score above what the benchmark's stable feature allows."""
    ceiling = board.dataset.ceiling
    best = [
        max(chosen.record.get(record_key(env, "in")) or 0 for env in chosen.result.run.test_envs)
        for chosen in cell.chosen
        if chosen.result.run.test_envs
    ]
    if ceiling and (above := [score for score in best if score > ceiling + PER_CENT.margin]):
        yield Finding(
            f"The chosen model beats the {ceiling:.0%} that the stable feature allows, so it uses "
            "the spurious one",
            f"{_span(above, PER_CENT)}{_share(len(above), cell)}",
        )


def _few_rows(board: Leaderboard, cell: Cell) -> Iterator[Finding]:
    if (rows := board.rows_scored(cell)) is not None and rows < FEW_ROWS:
        claim = f"The score rests on fewer than {FEW_ROWS} rows, so it says little"
        yield Finding(claim, counted(rows, "row"))


def _equal_rows(board: Leaderboard, cell: Cell) -> Iterator[Finding]:
    if rows := board.equal_rows(cell):
        total = sum(board.dataset.counts[env] for env in cell.envs)
        claim = "Some rows of the test domain equal a training row, which can flatter the score"
        yield Finding(claim, f"{rows:,} of {total:,}")


def _gaps(board: Leaderboard, cell: Cell) -> Iterator[Finding]:
    """Flag the runs and scores that are missing from a cell."""
    if missing := len(unfinished(cell.results)):
        yield Finding("Unfinished runs are left out", f"{missing} of {len(cell.results)}")
    elif len(cell.chosen) < len({result.run.trial for result in cell.results}):
        yield Finding(f"The runs lack the scores by which {board.rule} chooses")
    if len(cell.scores) < len(cell.chosen):
        yield Finding(f"The {board.dataset.metric} is undefined, and is left out of the average")


def _span(scores: Sequence[float], unit: Unit) -> str:
    """Return the range of `scores` as text."""
    ends = min(scores), max(scores)
    return " to ".join(dict.fromkeys(unit.text(unit.scale * score) for score in ends))


def _share(count: int, cell: Cell) -> str:
    """Return a clause on how many trials a finding covers, if there are several."""
    return f", in {count} of {len(cell.chosen)} trials" if len(cell.chosen) > 1 else ""
