"""`datjax report`: a study's scores, with what a reviewer needs in order to trust them."""

from pathlib import Path

__all__: list[str] = []


def print_report(folder: Path) -> None:
    """What `datjax report FOLDER` prints."""
    from datjax.analysis.report import make_report
    from datjax.analysis.tables import summary_tables
    from datjax.analysis.terminal import print_tables
    from datjax.study.records import read_study

    print_tables(summary_tables(make_report(read_study(folder))))
