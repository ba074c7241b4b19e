"""`datjax run`: plan a study, train what is missing, and print its report."""

import os
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import typer

from datjax.cli import flags
from datjax.cli.report import print_report
from datjax.data.options import DataOptions
from datjax.errors import UserError
from datjax.study.options import CallOptions, Hosts, Machine, SettingFlags, StudyOptions
from datjax.support.declarations import Option, declared_options
from datjax.support.stopping import on_stop

SET = Option(
    "Fix a setting, as in lr=1e-4, or for one algorithm, as in dat.eps=1.",
    "KEY=VALUE",
    panel=SettingFlags.PANEL,
    kind=tuple[str, ...],
)
HOLDERS = StudyOptions, CallOptions, SettingFlags, DataOptions, Machine, Hosts
OPTIONS = {name: option for holder in HOLDERS for name, option in declared_options(holder).items()}
OPTIONS["set"] = SET


@flags.taking(OPTIONS)
def run(
    context: typer.Context,
    words: Annotated[
        flags.Texts,
        typer.Argument(
            metavar="[STUDY.toml]", help="A study file. Flags override it.", show_default=False
        ),
    ] = None,
) -> None:
    """Train and compare algorithms. Without data or a file, run the demo.

    Each domain is held out in turn, and a model that trained on the others is scored on it.

    The whole comparison is called a study. To resume one, repeat its command.

    datjax run --data photos/

    datjax run --data patients.csv --label diagnosis --domain hospital
    """
    began = time.time()
    from datjax.api.request import read_request
    from datjax.api.running import carry_out, preview

    request = read_request(_keywords(flags.passed(context, OPTIONS), words or ()), began)
    if preview(request):
        return
    with resumable():
        study, failed, rule, leading = carry_out(request)
    if leading:
        remark = f"\n{request.about}\n" if request.about else ""
        print_report(study.report(select=rule) + remark)
    if failed:
        raise typer.Exit(1)


def _keywords(values: dict[str, Any], words: Sequence[str]) -> dict[str, Any]:
    """Return the flags as the arguments of `datjax.run`."""
    assignments = values.get("set", ())
    # Besides the study file, the words are the further assignments in `--set a=1 b=2`.
    files = [word for word in words if not (assignments and "=" in word) or word.endswith(".toml")]
    if len(named := [*files, *filter(None, [values.get("from_")])]) > 1:
        listed = ", ".join(map(str, named))
        raise UserError(f"Give one study file or --from, not {listed}. Lists take commas: erm,dat.")
    settings = {}
    for assignment in (*assignments, *(word for word in words if word not in files)):
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, such as lr=1e-4, not {assignment!r}.")
        # A prefix usually ends in a space.
        settings[key.strip()] = value if key.strip() == "prefix" else value.strip()
    return {"out": True, **values, "set": settings, "file": files[0] if files else None}


def resumable() -> AbstractContextManager[None]:
    """Return a context that says how to resume if a signal comes. By then the engine has saved."""
    as_script = Path(sys.argv[0]).name == "datjax"
    command = shlex.join(_once(["datjax", *sys.argv[1:]] if as_script else sys.orig_argv))
    message = os.fsencode(f"\nStopped, and saved. To resume:\n  {command}\n")
    return on_stop(lambda: os.write(2, message))


def _once(words: list[str]) -> Iterator[str]:
    """Yield the command's words without `--redo`, which would discard the saved runs again."""
    for before, word in zip(["", *words], words, strict=False):
        if "--redo" not in (before, word.partition("=")[0]):
            yield word
