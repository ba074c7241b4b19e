"""The `datjax` command. Each module here imports what it needs on use, so that help is quick."""

import sys
from collections.abc import Sequence

import typer

from datjax.cli import data, explain, export, identities, names, predict, report, run, status
from datjax.errors import UserError
from datjax.logs import log_to_standard_error

app = typer.Typer(
    help="Train models that hold up in domains they never saw.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(run.run)
app.command()(report.report)
app.command()(status.status)
app.command()(predict.predict)
app.command()(export.export)
app.command()(explain.explain)
app.command()(identities.identities)
app.command("list")(names.list_names)
app.add_typer(data.app, name="data")


def main(arguments: Sequence[str] | None = None) -> None:
    log_to_standard_error()
    try:
        app(args=arguments, prog_name="datjax")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:  # a full disk or a read-only folder, for instance
        print(f"Error: {error}. What was finished is kept.", file=sys.stderr)
        sys.exit(1)
