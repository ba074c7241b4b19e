"""The `datjax` command. Each module here imports what it needs on use, so that help is quick."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from datjax import __version__
from datjax.cli import (
    adapt,
    calibrate,
    data,
    explain,
    export,
    identities,
    names,
    predict,
    report,
    run,
    score,
    status,
)
from datjax.cli.help import Command, Group
from datjax.errors import UserError
from datjax.support.logs import log_to_standard_error
from datjax.support.messages import called_from
from datjax.support.stopping import exit_on_signals

app = typer.Typer(
    cls=Group,
    help=(
        "Train models that hold up in domains they never saw. A domain is a source of examples, "
        "such as a hospital, a camera or a speaker.\n\n"
        "To see a demo, type datjax run. To list a command's flags, add --help to it."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=Command)(run.run)
app.command(cls=Command)(report.report)
app.command(cls=Command)(status.status)
app.command(cls=Command)(predict.predict)
app.command(cls=Command)(adapt.adapt)
app.command(cls=Command)(score.score)
app.command(cls=Command)(calibrate.calibrate)
app.command(cls=Command)(export.export)
app.command(cls=Command)(explain.explain)
app.command(cls=Command)(identities.identities)
app.command("list", cls=Command)(names.list_names)
app.add_typer(data.app, name="data")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"datjax {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@called_from("shell")
def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake or a failing disk becomes a message and an exit code."""
    if arguments is None:  # a caller who gives some keeps the process
        exit_on_signals()
        if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack a name's letters
            sys.stdout.reconfigure(errors="backslashreplace")  # as standard error is
    log_to_standard_error()
    try:
        app(args=arguments, prog_name="datjax")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:  # a full disk or a read-only folder, for instance
        print(f"Error: {error}. What was finished is kept.", file=sys.stderr)
        sys.exit(1)
