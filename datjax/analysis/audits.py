"""Reasons not to take a score at its face value."""

from collections.abc import Iterator, Sequence

from datjax.analysis.scores import Board, Cell, trivial_name, trivial_score
from datjax.data.messages import counted
from datjax.metrics import record_key
from datjax.study.selection import mean_score

__all__: list[str] = []

# Scores closer than this are not told apart: about two standard errors on 10,000 examples.
MARGIN = 0.01


def warnings(board: Board, cell: Cell) -> list[str]:
    """All that bear on `cell`. An average has those of its domains."""
    if not cell.parts:
        return [*board_warnings(board), *cell_warnings(board, cell)]
    inherited = [f"{p.domain}: {text}" for p in cell.parts for text in cell_warnings(board, p)]
    return [*board_warnings(board), *inherited]


def board_warnings(board: Board) -> list[str]:
    """With a validation domain, the other domains are not split."""
    if not any(run.val_envs for run in board.columns.values()):
        return []
    seen = {
        "training-domain": "examples that the model was trained on",
        "oracle": "the very examples that it reports",
    }
    if board.rule not in seen:
        return []
    return [f"Here {board.rule} chooses on {seen[board.rule]}. Use --select ood-validation."]


def cell_warnings(board: Board, cell: Cell) -> list[str]:
    checks = (_learned_nothing, _beats_the_ceiling, _gaps)
    return [text for check in checks for text in check(board, cell)]


def _learned_nothing(board: Board, cell: Cell) -> Iterator[str]:
    """Under a reversed cue a coin toss beats every trained model, and a rule can prefer it."""
    metric, found = board.dataset.metric, []
    for chosen in cell.chosen:
        envs = chosen.result.run.train_envs(board.dataset)
        score = mean_score(chosen.record, envs, "out", metric)
        trivial = trivial_score(chosen.result, envs, "out", metric)
        if score is not None and trivial is not None and score <= trivial + MARGIN:
            found.append((score, trivial))
    if found:
        scores, trivials = zip(*found, strict=True)
        rival = trivial_name(cell.chosen[0].result).replace("majority", "the majority")
        yield (
            f"The chosen model is no better than {rival} on its training domains "
            f"({_span(scores)} against {_span(trivials)}{_share(len(found), cell)})."
        )


def _beats_the_ceiling(board: Board, cell: Cell) -> Iterator[str]:
    ceiling = board.dataset.ceiling
    best = [
        max(chosen.record.get(record_key(env, "in")) or 0 for env in chosen.result.run.test_envs)
        for chosen in cell.chosen
        if chosen.result.run.test_envs
    ]
    if ceiling and (above := [score for score in best if score > ceiling + MARGIN]):
        yield (
            f"The chosen model beats what the stable feature allows ({_span(above)} against "
            f"{100 * ceiling:.1f}{_share(len(above), cell)}), so it uses the spurious one."
        )


def _gaps(board: Board, cell: Cell) -> Iterator[str]:
    finished = [result for result in cell.results if result.status == "done"]
    if missing := len(cell.results) - len(finished):
        yield f"Left out: {missing} of {counted(len(cell.results), 'run')}, which did not finish."
    elif len(cell.chosen) < len({result.run.trial for result in finished}):
        yield f"The records lack the scores by which {board.rule} chooses."
    if len(cell.scores) < len(cell.chosen):
        yield f"The {board.dataset.metric} is undefined here, and is left out of the average."


def _span(scores: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{100 * score:.1f}" for score in (min(scores), max(scores))))


def _share(count: int, cell: Cell) -> str:
    return f", in {count} of {len(cell.chosen)} trials" if len(cell.chosen) > 1 else ""
