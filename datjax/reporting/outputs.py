"""The files that a user asks for. None replaces an input, or a study's files or data."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from datjax.errors import UserError
from datjax.files import check_writable, replacing, user_path
from datjax.study import archives
from datjax.study.records import CHECKPOINTS, DONE, MODEL, RECORDS, STOPPED
from datjax.study.spec import FILE_NAME, read_spec

Input = tuple[Path, dict[str, Any]]  # and the options by which it is read
_inputs: ContextVar[tuple[str | Path, ...]] = ContextVar("inputs", default=())


@contextmanager
def sparing(inputs: Iterable[str | Path]) -> Iterator[None]:
    """Inside the block no output replaces these, nor the data of a study among or around them."""
    token = _inputs.set((*_inputs.get(), *inputs))
    try:
        yield
    finally:
        _inputs.reset(token)


def output_file(out: str | os.PathLike[str], is_model: bool = False) -> Path:
    """`out`, if it may be written. Outside a run's folder, a model may be named as a run's is."""
    out = user_path(out)
    if out.exists() and not out.is_file():
        kind = "a folder" if out.is_dir() else "no plain file"
        raise UserError(f"{out} is {kind}. Name a file to write.")
    if any(_is_a_studys(path, is_model) for path in (out, out.resolve())):
        raise UserError(f"Writing {out} could take the place of results. Use another name.")
    for spared, options in _spared() if out.exists() else ():
        if _holds(spared, options, out):
            whose = "an input" if spared == out else f"the input {spared}, or a part of it"
            raise UserError(f"Writing {out} would replace {whose}. Use another --out.")
    check_writable(out.resolve())
    return out


def model_file(out: Path) -> Path:
    """For a command that makes a model from another."""
    if out.suffix != ".safetensors":
        raise UserError(f"--out is a model's file. Name it like {out.stem}.safetensors.")
    return output_file(out, is_model=True)


def write_file(path: Path, content: bytes) -> None:
    path = output_file(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def _is_a_studys(file: Path, is_model: bool) -> bool:
    if file.name == MODEL:
        return not is_model or file.with_name(RECORDS).exists()
    marks = {"plugins": FILE_NAME, CHECKPOINTS: RECORDS}  # a folder, and the file beside it
    return file.name in (FILE_NAME, RECORDS, DONE, STOPPED, ".lock") or any(
        folder.with_name(marks[folder.name]).exists()
        for folder in file.parents
        if folder.name in marks
    )


def _spared() -> Iterator[Input]:
    for path in map(user_path, _inputs.get()):
        yield path, {}
        for folder in (path, *path.resolve().parents[:2]):  # a run's folder, or its model
            if archives.exists(folder / FILE_NAME):
                yield from _read_by(folder)


def _read_by(study: Path) -> Iterator[Input]:
    spec = read_spec(study)
    own = (data for data in spec.datasets.values() if not data.benchmark)
    yield from ((Path(data.location), data.options) for data in own)
    for method in (method for by_label in spec.methods.values() for method in by_label.values()):
        named = (Path(str(values.default)) for values in method.space.values())
        yield from ((path, {}) for path in named if path.is_absolute())  # pretrained weights


def _holds(spared: Path, options: dict[str, Any], file: Path) -> bool:
    """Whether `file` is `spared`, or is read through it."""
    if spared.is_file():
        return spared.samefile(file) or _lists(spared, options, file)
    if (spared / FILE_NAME).exists() or (spared / RECORDS).exists():
        return False  # reports may lie among results
    if any(spared.glob(f"*/{RECORDS}")):
        return False
    seen, target = set(), os.path.realpath(file)
    for folder, folders, names in os.walk(spared, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
        seen.add(real)
        alike = (Path(real, name) for name in names if name.endswith(file.suffix))
        if target in map(os.path.realpath, alike):
            return True
    return False


def _lists(spared: Path, options: dict[str, Any], file: Path) -> bool:
    from datjax.data.listings.manifests import lists
    from datjax.data.options import DataOptions

    return lists(spared, DataOptions(**options), file)
