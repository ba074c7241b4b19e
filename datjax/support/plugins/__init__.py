"""A user's own algorithm or model: a file named as FILE.py:NAME, or a Python object.

Either has a `name`, a `title` for messages, an identity under which it is `stored`, the `files`
that a study keeps of it, and `load()`.
"""

import hashlib
import json
import re
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import pydantic

from datjax.errors import UserError, first_line
from datjax.support.files import user_path, write_text
from datjax.support.plugins import importing
from datjax.support.plugins.installed import is_library_path
from datjax.support.plugins.neighbours import find_neighbours, read_source, sources_within

STORED_FILE = re.compile(r"(plugins/[0-9a-f]+)/([^/\\]+\.py):([^/\\:]+)")
STORED_OBJECT = re.compile(r"object:[0-9a-f]{16}:(.*)", re.DOTALL)


@dataclass(frozen=True)
class Plugin:
    """A file's text, held apart from the file so that studies and saved models can keep it."""

    file_name: str
    name: str
    source: str
    # The user's modules that it imports: each one's path as if it lay beside the file, and its text
    neighbours: tuple[tuple[str, str], ...] = ()

    @property
    def title(self) -> str:
        return self.file_name

    @property
    def digest(self) -> str:
        content = json.dumps([self.source, self.neighbours]) if self.neighbours else self.source
        return hashlib.sha256(content.encode()).hexdigest()

    @property
    def stored(self) -> str:
        """Where a study keeps its copy. The path holds the hash, so an edit changes it."""
        return f"plugins/{self.digest[:16]}/{self.file_name}:{self.name}"

    @property
    def files(self) -> dict[str, str]:
        return {self.file_name: self.source, **dict(self.neighbours)}

    def load(self) -> Any:
        """Run the file, once in a process, and return what it defines as `name`."""
        try:
            defined = vars(importing.run(self.digest, tuple(self.files.items())))
        except Exception as error:
            raise UserError(failure(self, error)) from error
        if self.name not in defined:
            public = ", ".join(name for name in defined if not name.startswith("_"))
            raise UserError(f"{self.file_name} defines no {self.name}. Choose from: {public}.")
        return defined[self.name]


@dataclass(frozen=True)
class Object:
    """An object of the caller's process. Only its name and its hash are ever written."""

    name: str
    digest: str
    value: Annotated[Any, pydantic.Field(exclude=True)] = field(
        default=None, compare=False, repr=False
    )

    @property
    def title(self) -> str:
        return self.name

    @property
    def stored(self) -> str:
        return f"object:{self.digest[:16]}:{self.name}"

    @property
    def files(self) -> dict[str, str]:
        return {}

    def load(self) -> Any:
        return self.value


Code = Plugin | Object


def is_code(spec: str) -> bool:
    """Return whether `spec`, as typed or as stored, names a user's code and nothing built in."""
    return ".py:" in spec or spec.endswith(".py") or bool(STORED_OBJECT.fullmatch(spec))


def read_plugin(spec: str) -> Plugin:
    """Read FILE.py:NAME and its neighbours, without running them."""
    _refuse_object(spec)
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"Say what to take from {spec}, as in FILE.py:NAME.")
    path = user_path(file)
    source = read_source(path)
    return Plugin(path.name, name, source, find_neighbours(path, source))


def write_stored(spec: str, code: Code, study: Path) -> None:
    """Write the study's copy of the code's files, where the stored name `spec` points."""
    for name, source in code.files.items():
        path = _inside(study, _stored_file(spec, study).parent / name)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, source)


def read_stored(spec: str, study: Path) -> Plugin:
    """Read a study's copy and check its hash, which under a former rule omits the neighbours."""
    file = _stored_file(spec, study)
    alone = Plugin(file.name, spec.rpartition(":")[2], read_source(file))
    beside = (path for path in sources_within(file.parent) if path != file.name)
    neighbours = tuple((path, read_source(_inside(study, file.parent / path))) for path in beside)
    plugin = replace(alone, neighbours=neighbours)
    if spec not in (plugin.stored, alone.stored):
        raise UserError(f"The copy {study / spec} has changed since the study was made.")
    return plugin


def locate_stored(spec: str, study: Path) -> str:
    """Return a study's copy as FILE.py:NAME. An object has no copy, and keeps its name."""
    if STORED_OBJECT.fullmatch(spec):
        return spec
    return f"{_stored_file(spec, study)}:{spec.rpartition(':')[2]}"


def is_studys_copy(spec: str) -> bool:
    """Return whether FILE.py:NAME, as typed, leads to a copy that some study keeps."""
    file = user_path(spec.rpartition(":")[0]).resolve()
    return any(re.fullmatch("plugins/[0-9a-f]{16}", "/".join(p.parts[-2:])) for p in file.parents)


def _stored_file(spec: str, study: Path) -> Path:
    """Return the path of a study's copy, and refuse a name that points anywhere else."""
    _refuse_object(spec)
    if not (parts := STORED_FILE.fullmatch(spec)):
        raise UserError(f"{study} is damaged: {spec} is not the name of a copy in plugins/.")
    return _inside(study, study / parts[1] / parts[2])


def _inside(study: Path, path: Path) -> Path:
    """Return `path`, unless a link leads it out of the study."""
    if not user_path(path).resolve().is_relative_to(study.resolve()):
        raise UserError(f"{path} is a link that leads out of the study. Replace it with a copy.")
    return path


def _refuse_object(spec: str) -> None:
    """Refuse the stored name of a Python object, of which there is no copy to read."""
    if parts := STORED_OBJECT.fullmatch(spec):
        raise UserError(
            f"{parts[1]} was a Python object, and a study holds no copy of one. Pass it again, in "
            "Python, to datjax.run or datjax.fit."
        )


def failure(code: Code, error: Exception) -> str:
    """Describe an error in a user's code, with the last of their lines that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    where = ""
    for frame in (frame for frame in frames if not is_library_path(frame.filename)):
        within = "" if frame.filename == code.title else f", in {Path(frame.filename).name}"
        where = f"{within}, line {frame.lineno},"
    return f"{code.title}{where} fails with {type(error).__name__}: {first_line(error)}"
