"""The `datjax` command. Each module here imports what it needs on use, so that help is quick."""

import sys
from collections.abc import Sequence

import typer

from datjax.cli import identities, report, status
from datjax.errors import UserError

__all__: list[str] = []

app = typer.Typer(
    help="Train models that hold up in domains they never saw.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(report.report)
app.command()(status.status)
app.command()(identities.identities)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(args=arguments, prog_name="datjax")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:  # a full disk or a read-only folder, for instance
        print(f"Error: {error}. What was finished is kept.", file=sys.stderr)
        sys.exit(1)
