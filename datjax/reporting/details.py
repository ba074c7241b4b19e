"""The further tables of an HTML page, which has room for them."""

from collections.abc import Iterator

from datjax.reporting.document import Entry, Line, Table
from datjax.reporting.entries import figure_entry, number, title, trials_entry, trials_phrase
from datjax.reporting.key import key_table
from datjax.reporting.report import Report, searched
from datjax.reporting.scores import Cell, Leaderboard, on_one_domain


def detail_tables(report: Report) -> Iterator[Table]:
    """Yield the key, single sources' scores by test domain, the chosen models, and the data."""
    yield key_table(report)
    for board in report.boards:
        if board.protocol.by_source and not board.is_wide:
            yield _by_test_domain(report, board)
        if not board.is_wide:
            yield _chosen(board)
    for name, dataset in report.study.spec.datasets.items():
        counts = zip(dataset.domains, dataset.counts, strict=False)
        lines = [Line(domain, [Entry(f"{count:,}")]) for domain, count in counts]
        outputs = {"Classes": dataset.classes, "Targets": dataset.targets}
        notes = [f"{kind}: {', '.join(names)}." for kind, names in outputs.items() if names]
        if lines or notes:
            notes += dataset.notes
            yield Table(f"{name}: the data", "", ["domain", "examples"], lines, notes=notes)


def _by_test_domain(report: Report, board: Leaderboard) -> Table:
    """Return the scores of each single source on each of its test domains."""
    envs = sorted({env for run in board.columns.values() for env in run.test_envs})

    def entry(cell: Cell, env: int) -> Entry:
        if env not in board.columns[cell.domain].test_envs:
            return Entry()
        scores = on_one_domain(cell, env, board.dataset.metric)
        return trials_entry(board.metric.unit, scores, report.ddof)

    lines = [
        Line(f"{row.label} from {cell.domain}", [entry(cell, env) for env in envs])
        for row in board.rows
        for cell in row.cells
    ]
    header = ["algorithm", *(board.dataset.domains[env] for env in envs)]
    caption = (
        f"{board.metric.heading} by test domain · rule {board.rule} · {trials_phrase([board])}"
    )
    return Table(title(board), caption, header, lines)


def _chosen(board: Leaderboard) -> Table:
    """Return a line for each chosen model, with its draw, step, score and searched settings."""
    lines = []
    for row in board.rows:
        names = searched(row.average.results)
        winners = [(cell, chosen) for cell in row.cells for chosen in cell.chosen]
        for cell, chosen in winners:
            run, hparams = chosen.result.run, chosen.result.hparams
            settings = ", ".join(f"{name} {number(hparams.get(name))}" for name in names)
            texts = [cell.domain, run.trial, run.draw, chosen.record["step"]]
            score = figure_entry(board.metric.unit, cell.scores.get(run.trial))
            lines.append(Line(row.label, [*(Entry(str(t)) for t in texts), score, Entry(settings)]))
    header = ["algorithm", "domain", "trial", "draw", "step", "score", "searched settings"]
    return Table(
        f"{title(board)}: the chosen models", f"rule {board.rule}", header, lines, prose=True
    )
