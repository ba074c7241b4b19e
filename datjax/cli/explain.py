"""`datjax explain`: which columns a model relies on, where it looks, and each domain's δ."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from datjax.cli import choosing, flags
from datjax.cli.predict import RowsFormat
from datjax.cli.report import print_report
from datjax.data.options import LABELLING

log = logging.getLogger(__name__)
SHUFFLING = "The importance of a table's columns"
SAMPLING = "Images from the study's own data"
CHOICE = choosing.CHOICE | {
    "algorithm": choosing.CHOICE["algorithm"]._replace(
        help="Side by side. Default: all.", metavar="NAMES"
    ),
    "test_domain": choosing.CHOICE["test_domain"]._replace(metavar="NAME|each|none"),
}


@flags.taking(CHOICE, flags.SAVING, flags.FILES, flags.of_data(*LABELLING), flags.MANIFEST)
def explain(
    context: typer.Context,
    location: choosing.Location,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="TABLE|IMAGE...",
            help="A table with labels; or images, folders or arrays.",
            show_default=False,
        ),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The figure: .png, .pdf or .svg.")
    ] = Path("explain.png"),
    class_name: Annotated[
        str | None,
        typer.Option("--class", metavar="NAME", help="Explain this class, not the predicted one."),
    ] = None,
    deltas: Annotated[
        bool, typer.Option("--deltas", help="Draw each training domain's perturbation.")
    ] = False,
    metric: Annotated[
        flags.Text, flags.flag(SHUFFLING, "Default: log-loss, or a regression's mae.", "NAME")
    ] = None,
    repeats: Annotated[
        int | None, flags.flag(SHUFFLING, "Shuffles of each column. Default: 5.", "N")
    ] = None,
    across_domains: Annotated[
        bool | None,
        flags.flag(
            SHUFFLING, "Shuffle among all rows, not within domains.", None, "--across-domains"
        ),
    ] = None,
    format: Annotated[
        RowsFormat, flags.flag(SHUFFLING, "How to print it.", None, case_sensitive=False)
    ] = RowsFormat.TABLE,
    sample: Annotated[
        int | None, flags.flag(SAMPLING, "Draw this many at random from each test domain.", "N")
    ] = None,
    from_domain: Annotated[
        list[str] | None, flags.flag(SAMPLING, "Draw them from these domains instead.", "NAMES")
    ] = None,
    seed: Annotated[
        int | None, flags.flag(None, "Another seed gives other shuffles, or another sample.", "N")
    ] = None,
    data_dir: Annotated[
        Path | None, flags.flag(SAMPLING, "Where the benchmarks are, if they have moved.", "DIR")
    ] = None,
    trust: choosing.Trust = False,
) -> None:
    """Show the importance of a table's columns, Grad-CAM maps of images, or the perturbations."""
    from datjax.reporting import importances
    from datjax.reporting.explaining import explain_models, make_sample
    from datjax.study.options import Wanted

    shuffling = {"metric": metric, "repeats": repeats, "across_domains": across_domains}
    shuffling["seed"] = None if sample else seed
    explained = explain_models(
        location,
        Wanted(**flags.passed(context, CHOICE)),
        inputs=inputs or (),
        sample=make_sample(sample, from_domain or (), seed),
        shuffling={name: value for name, value in shuffling.items() if value is not None},
        class_name=class_name,
        deltas=deltas,
        options=flags.data_options(context, data_dir=data_dir),
        out=out,
        trust=trust,
    )
    if not explained.importances:
        typer.echo(out)
        return
    render = {"table": importances.as_table, "csv": importances.as_csv, "json": importances.as_json}
    print_report(render[format](explained.importances))
    log.info("Wrote %s.", out)
