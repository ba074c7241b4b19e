"""Finding the user's own modules that a file imports, by reading its import statements."""

import ast
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from datjax.errors import UserError
from datjax.support.plugins.installed import is_library


def read_source(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as UTF-8 text: {error}.") from None


def find_neighbours(file: Path, source: str) -> tuple[tuple[str, str], ...]:
    """Return the path and the text of each of the user's modules that `file` needs.

    They lie beside it or on `sys.path`, and each path is relative to that folder.
    """
    folders = [file.parent, *map(Path, sys.path)]
    texts: dict[str, str] = {}
    waiting, seen = list(_imported(source, package="")), {file.stem}
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        if not is_library(module) and (place := locate(module, folders)):
            folder, path = place
            texts[path] = read_source(folder / path)
            waiting += _imported(texts[path], package_of(path))
    return tuple(sorted(texts.items()))


def locate(module: str, folders: Sequence[Path]) -> tuple[Path, str] | None:
    """Return the first of `folders` that has the module, and its path there."""
    top = module.partition(".")[0]
    for folder in folders:
        for path in paths_of(module):
            if (folder / path).is_file():
                return folder, path
        if any((folder / path).is_file() for path in paths_of(top)):
            break  # this package hides any later one of its name
    return None


def paths_of(module: str) -> tuple[str, str]:
    """Return a module's paths as a package, which comes first, and as a single file."""
    stem = module.replace(".", "/")
    return f"{stem}/__init__.py", f"{stem}.py"


def package_of(path: str) -> str:
    return ".".join(path.split("/")[:-1])


def absolute(module: str, package: str, level: int) -> str:
    """Resolve `from ..module import`. Above its packages, it reaches the neighbours."""
    parents = package.split(".") if level else []
    return ".".join(filter(None, [*parents[: max(0, len(parents) + 1 - level)], module]))


def sources_within(folder: Path) -> list[str]:
    """Return the paths of all that could be imported from `folder`."""
    paths = (path.relative_to(folder) for path in folder.rglob("*.py"))
    importable = (path for path in paths if all(map(str.isidentifier, path.with_suffix("").parts)))
    return sorted(path.as_posix() for path in importable)


def _imported(source: str, package: str) -> Iterator[str]:
    """Yield each imported name that may be a module, wherever it stands, and its packages."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # running it will say where
        return
    names = _listed(tree, package)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = absolute(node.module or "", package, node.level)
            names += (f"{module}.{alias.name}".lstrip(".") for alias in node.names)
    for parts in (name.split(".") for name in names):
        starts = (parts[:length] for length in range(1, len(parts) + 1))
        yield from (".".join(start) for start in starts if all(map(str.isidentifier, start)))


def _listed(tree: ast.Module, package: str) -> list[str]:
    """Return what `from package import *` may load, going by `__all__`."""
    for statement in tree.body if package else ():
        match statement:
            case ast.Assign([ast.Name("__all__")], ast.List(items) | ast.Tuple(items)):
                return [f"{package}.{i.value!s}" for i in items if isinstance(i, ast.Constant)]
    return []
