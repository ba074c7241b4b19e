"""A user's own algorithm or model, named as FILE.py:NAME."""

import functools
import hashlib
import linecache
import sys
import traceback
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datjax.errors import UserError
from datjax.files import user_path


@dataclass(frozen=True)
class Plugin:
    """A file's text, held apart from the file so that studies and saved models can keep it."""

    file_name: str
    name: str
    source: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()

    @property
    def stored_file(self) -> str:
        """Where a study keeps its copy. The path holds the hash, so an edit changes it."""
        return f"plugins/{self.digest[:16]}/{self.file_name}"

    @property
    def stored(self) -> str:
        return f"{self.stored_file}:{self.name}"

    def load(self) -> Any:
        """Runs the file, once in a process, and returns its `name`."""
        defined = vars(_module(self.file_name, self.source, self.digest))
        if self.name not in defined:
            public = ", ".join(name for name in defined if not name.startswith("_"))
            raise UserError(f"{self.file_name} defines no {self.name}. Choose from: {public}.")
        return defined[self.name]


def is_plugin(spec: str) -> bool:
    return ".py:" in spec or spec.endswith(".py")


def read_plugin(spec: str, relative_to: Path = Path()) -> Plugin:
    """Reads the file without running it."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"Say what to take from {spec}, as in FILE.py:NAME.")
    path = relative_to / user_path(file)
    try:
        return Plugin(path.name, name, path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as UTF-8 text: {error}.") from None


def read_stored(spec: str, study: Path) -> Plugin:
    """A study's copy, checked against its hash."""
    plugin = read_plugin(spec, study)
    if plugin.stored != spec:
        raise UserError(f"The copy {study / spec} has changed since the study was made.")
    return plugin


@functools.cache
def _module(file_name: str, source: str, digest: str) -> types.ModuleType:
    module = sys.modules[f"datjax_plugin_{digest}"] = types.ModuleType(f"datjax_plugin_{digest}")
    linecache.cache[file_name] = (len(source), None, source.splitlines(keepends=True), file_name)
    try:
        exec(compile(source, file_name, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UserError(failure(file_name, error)) from error
    return module


def failure(file_name: str, error: Exception) -> str:
    """An error in a user's file, with its line."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == file_name]
    where = f", line {lines[-1]}," if lines else ""
    cause = str(error).strip().partition("\n")[0]
    return f"{file_name}{where} fails with {type(error).__name__}: {cause}"
