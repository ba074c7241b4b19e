"""The files that a user asks for. Each replaces only an earlier output of its own kind."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from datjax.errors import UserError
from datjax.study.store.records import CHECKPOINTS, DONE, MODEL, PREDICTIONS, RECORDS, STOPPED
from datjax.study.store.spec import FILE_NAME
from datjax.support.files import check_writable, replacing, user_path
from datjax.support.signatures import Kind, is_output


def output_file(out: str | os.PathLike[str], kind: Kind) -> Path:
    """Return `out`, if an output of this kind may be written there."""
    out = user_path(out)
    if out.exists() and not out.is_file():
        what = "a folder" if out.is_dir() else "no plain file"
        raise UserError(f"{out} is {what}. Name a file to write.")
    if any(_is_a_studys(path, kind) for path in (out, out.resolve())):
        raise UserError(f"Writing {out} could take the place of results. Use another name.")
    if out.exists() and out.stat().st_size and not is_output(out, kind):
        raise UserError(
            f"Writing {out} would replace a file that is no {kind} of datjax. Use another name, "
            "or delete that file first."
        )
    check_writable(out.resolve())
    return out


def model_file(out: Path, source: Path) -> Path:
    """Return `out`, if it may hold a model that is made from the one at `source`."""
    if out.suffix != ".safetensors":
        raise UserError(f"--out is a model's file. Name it like {out.stem}.safetensors.")
    out, source = output_file(out, "model"), user_path(source)
    if out.exists() and source.exists() and out.samefile(source):
        raise UserError(f"Writing {out} would replace the model that is read. Use another --out.")
    return out


def write_file(path: Path, content: bytes, kind: Kind) -> None:
    """Write an output whole, or not at all."""
    write_files({path: content}, kind)


def write_files(contents: Mapping[Path, bytes], kind: Kind) -> None:
    """Write an output, and then any files that describe it, each whole or not at all.

    The output is the first to go and the last to come. So wherever the process is killed, it never
    lies without its description, by which it is recognised, nor beside that of another.
    """
    output, *descriptions = paths = [output_file(path, kind).resolve() for path in contents]
    with ExitStack() as stack:
        for path, content in zip(paths, contents.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(replacing(path)).write_bytes(content)
        if descriptions:
            output.unlink(missing_ok=True)


def _is_a_studys(file: Path, kind: Kind) -> bool:
    """Return whether a study would take this for one of its own files, existing or not."""
    # Outside a run's folder, a model may be named as a run's is.
    if file.name in (MODEL, PREDICTIONS):
        return kind != "model" or file.with_name(RECORDS).exists()
    marks = {"plugins": FILE_NAME, CHECKPOINTS: RECORDS}  # a folder, and the file beside it
    return file.name in (FILE_NAME, RECORDS, DONE, STOPPED, ".lock") or any(
        folder.with_name(marks[folder.name]).exists()
        for folder in file.parents
        if folder.name in marks
    )
