"""Draws penalties.png from the study penalties.tar.xz, and prints its late figures as a table."""

from pathlib import Path

import numpy as np

from datjax import Study
from datjax.reporting.canvas import as_bytes, styled
from datjax.reporting.penalty_curves import TITLES, values_by_step
from datjax.reporting.report import make_report
from datjax.study.store.records import read_study

ARCHIVE = Path(__file__).with_name("penalties.tar.xz")
LATE = 1500  # the table averages the evaluations after this step

with styled():
    ARCHIVE.with_name("penalties.png").write_bytes(
        as_bytes(Study(ARCHIVE).plot("penalties"), "png")
    )

(board,) = make_report(read_study(ARCHIVE)).boards
for row in board.rows:
    cells = []
    for term in TITLES:
        by_step = values_by_step(board, row, term)
        trials = np.mean([values for step, values in by_step.items() if step > LATE], axis=0)
        cells.append(f"{trials.mean():.2g} ({trials.min():.2g} to {trials.max():.2g})")
    print(f"| {row.label} |", " | ".join(cells), "|")
