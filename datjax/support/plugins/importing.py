"""Running a file's text with its neighbours', apart from the modules of the process.

Their `import` statements go to an importer of their own. So two files can each have a `helpers`,
as can two versions of one file, and the caller's `helpers` stays the caller's.
"""

import builtins
import functools
import linecache
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from datjax.support.plugins.installed import is_library
from datjax.support.plugins.neighbours import absolute, locate, package_of, paths_of


@functools.cache
def run(digest: str, files: tuple[tuple[str, str], ...]) -> ModuleType:
    """Run the first of `files`, which are paths with their texts, and return its module."""
    return Importer(f"datjax_plugin_{digest}", dict(files)).main()


class Importer:
    """An import system for one plug-in's files. Other names go to Python's own."""

    def __init__(self, prefix: str, files: Mapping[str, str]) -> None:
        self.prefix, self.files = prefix, files
        self.modules: dict[str, ModuleType] = {}
        self.first = next(iter(files))

    def main(self) -> ModuleType:
        return self._execute(self.first.removesuffix(".py"), self.first)

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """Stand in for `__import__` within the plug-in's modules."""
        wanted = absolute(name, globals["__package__"], level) if level else name
        if wanted and not self._holds(wanted):
            return builtins.__import__(wanted, fromlist=fromlist or ())
        module = self._module(wanted)
        for item in fromlist or ():
            for part in getattr(module, "__all__", ()) if item == "*" else [item]:
                inner = f"{wanted}.{part}".lstrip(".")
                if not hasattr(module, part) and self._holds(inner):
                    setattr(module, part, self._module(inner))
        return module if fromlist else self._module(wanted.partition(".")[0])

    def _holds(self, name: str) -> bool:
        """Return whether the module `name` is among the plug-in's files."""
        package, single_file = paths_of(name)
        if single_file == self.first:  # a file may have the name of a library that it imports
            return not is_library(name)
        folder = package.removesuffix("__init__.py")
        return any(path == single_file or path.startswith(folder) for path in self.files)

    def _module(self, name: str) -> ModuleType:
        parent, _, last = name.rpartition(".")
        holder = self._module(parent) if parent else None
        if name not in self.modules:
            path = next((path for path in paths_of(name) if path in self.files), None)
            module = self._execute(name, path)
            if holder:
                setattr(holder, last, module)
        return self.modules[name]

    def _execute(self, name: str, path: str | None) -> ModuleType:
        """Run a file as a new module. Without a `path`, make a package with no `__init__.py`."""
        module = self.modules[name] = ModuleType(f"{self.prefix}.{name}")
        if path is None:
            return module
        sys.modules[module.__name__] = module  # where dataclasses look up their annotations
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        module.__package__, source, shown = package_of(path), self.files[path], path
        if path != self.first:
            shown = f"{self.prefix}/{path}"
            # A module on PYTHONPATH may read data that lie beside it.
            if original := locate(name, list(map(Path, sys.path))):
                module.__file__ = str(Path(*original).absolute())
        linecache.cache[shown] = (len(source), None, source.splitlines(keepends=True), shown)
        try:
            exec(compile(source, shown, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del self.modules[name], sys.modules[module.__name__]
            raise
        return module
