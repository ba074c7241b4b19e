"""The `datjax` command. Each module here imports what it needs on use, so that help is quick."""

import logging
import sys
from collections.abc import Sequence

import typer

from datjax.cli import data, explain, export, identities, names, predict, report, run, status
from datjax.errors import UserError

__all__: list[str] = []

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


class _ToStandardError(logging.Handler):
    """Looks up `sys.stderr` for each line, which keeps lines above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        print(label + record.getMessage(), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    log = logging.getLogger("datjax")
    log.handlers, log.propagate = [_ToStandardError()], False
    log.setLevel(logging.INFO)
    try:
        app(args=arguments, prog_name="datjax")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:  # a full disk or a read-only folder, for instance
        print(f"Error: {error}. What was finished is kept.", file=sys.stderr)
        sys.exit(1)
