"""The key to an HTML page, for a reader who did not run the study."""

from datjax.reporting.document import Entry, Line, Table
from datjax.reporting.report import Report
from datjax.reporting.scores import Row
from datjax.study.baselines import BASELINES

TERMS = {
    "domain": "A place, device or time that the data came from, such as one hospital.",
    "test domain": "A domain that is kept out of a model's training, to stand in for a new one.",
    "trial": "A repetition of the whole study, with other random numbers.",
    "draw": "One choice of a method's settings, such as its learning rate. Draw 0 is the default.",
}
# Other algorithms are for readers who know them by name.
ALGORITHMS = {
    "erm": "Ordinary training, which lowers the average error on the training domains.",
    "dat": "Domain-wise adversarial training, in which the model learns to ignore a shift of "
    "all the inputs of a domain.",
}


def key_table(report: Report) -> Table:
    """Return what the report's methods, metrics, rules and terms mean."""
    meanings: dict[str, str] = {}
    for board in report.boards:
        meanings |= {row.label: about for row in board.rows if (about := _described(row))}
        better = "Lower" if board.metric.lower_is_better else "Higher"
        meanings[board.metric.title] = f"{board.metric.about}. {better} is better."
        meanings[f"rule {board.rule}"] = f"The scores are of the models {board.chosen_by.caption}."
    lines = [Line(term, [Entry(about)]) for term, about in (meanings | TERMS).items()]
    return Table("What the words mean", "", ["word", "meaning"], lines, prose=True)


def _described(row: Row) -> str | None:
    """Return what a row's method is, if it is one that a newcomer meets."""
    if not (method := row.method):
        return None
    if method.derived in BASELINES:
        return BASELINES[method.derived].about
    about = None if method.derived else ALGORITHMS.get(method.algorithm)
    has_trees = any(chosen.result.outcome.get("trees") for chosen in row.average.chosen)
    return about and about + (" Its network is averaged with boosted trees." if has_trees else "")
