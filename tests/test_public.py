"""What users' programs rely on. `public.json` may gain entries; it changes only at a release."""

import ast
import importlib
import importlib.metadata
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import datjax
from datjax.algorithms import ALGORITHMS
from datjax.cli import app
from datjax.data.sources import BENCHMARKS
from datjax.models import MODELS
from datjax.models.layers import GlobalPool
from datjax.settings import declared
from datjax.study.planning.config import Config, preset_summaries
from datjax.study.planning.spaces import DataSettings
from datjax.training.settings import RunSettings

PINNED = Path(__file__).with_name("public.json")


def parameters(function):
    if not callable(function) or function in (datjax.UserError, GlobalPool):
        return ""
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    plain = [
        p.replace(default=...) if callable(p.default) and p.default is not p.empty else p
        for p in plain
    ]
    return str(inspect.Signature(plain))


def python_names():
    names = ["datjax", *(found.name for found in pkgutil.walk_packages(datjax.__path__, "datjax."))]
    for module in map(importlib.import_module, names):
        for name in getattr(module, "__all__", ()):
            yield f"{module.__name__}.{name}", parameters(getattr(module, name))
    for owner in ("Model", "Study"):
        for name, member in vars(getattr(datjax, owner)).items():
            if not name.startswith("_"):
                yield f"datjax.{owner}.{name}", parameters(member)


def flags(command, prefix="datjax"):
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{prefix} {name}")
    names = (name for option in command.params for name in option.opts + option.secondary_opts)
    yield prefix, " ".join(sorted(name for name in names if name.startswith("--")))


def surface():
    holders = {name: algorithm.hparams for name, algorithm in ALGORITHMS.items()}
    holders |= MODELS | {"run": RunSettings, "data": DataSettings}
    return {
        **dict(python_names()),
        **dict(flags(typer.main.get_command(app))),
        **{f"settings of {name}": " ".join(sorted(declared(h))) for name, h in holders.items()},
        "data sets": " ".join(BENCHMARKS),
        "presets": " ".join(preset_summaries()),
        "keys of a study file": " ".join(sorted(Config.model_fields)),
    }


def arguments(signature):
    """Those that a call can give by position, those that it can name, and each one's default."""
    code = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [one.arg for one in code.posonlyargs + code.args]
    defaults = dict(zip(positional[::-1], code.defaults[::-1], strict=False))
    defaults |= dict(zip((one.arg for one in code.kwonlyargs), code.kw_defaults, strict=True))
    named = {one.arg: defaults.get(one.arg) for one in code.args + code.kwonlyargs}
    rest = {"*": code.vararg, "**": code.kwarg}
    named = {name: default and ast.dump(default) for name, default in named.items()}
    return positional, named | {star: "any" for star in rest if rest[star]}


def keeps_working(before, now):
    """A list of words may grow, and a signature may gain optional arguments after its own."""
    if not before.startswith("("):
        return set(before.split()) <= set(now.split())
    (order, old), (new_order, new) = arguments(before), arguments(now)
    kept = all(name in new and default in (None, new[name]) for name, default in old.items())
    added = [default for name, default in new.items() if name not in old]
    return kept and all(added) and new_order[: len(order)] == order


@pytest.mark.parametrize(
    ("now", "allowed"),
    [
        ("(a, b=1, c=2, *, d=3, e=4)", True),
        ("(a=0, b=1, *, d=3)", True),
        ("(a, b=1, *, d=3, e)", False),
        ("(a, c=2, b=1, *, d=3)", False),
        ("(a, b=2, *, d=3)", False),
        ("(a, b=1)", False),
        ("(a, *, b=1, d=3)", False),
    ],
)
def test_only_optional_arguments_may_be_added(now, allowed):
    assert keeps_working("(a, b=1, *, d=3)", now) == allowed


def test_the_public_surface_is_pinned():
    found, pinned = surface(), json.loads(PINNED.read_text(encoding="utf-8"))
    assert found.keys() == pinned.keys()
    assert [name for name in pinned if not keeps_working(pinned[name], found[name])] == []


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("datjax.objectives", {"flax", "orbax", "tensorflow_datasets", "matplotlib"}),
        ("datjax.api.study", {"jax", "pandas", "matplotlib"}),
        ("datjax.cli", {"jax", "pandas", "scipy", "sklearn", "matplotlib"}),
    ],
)
def test_an_import_loads_only_what_it_needs(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert module in loaded
    assert not unwanted & set(loaded)


def test_help_shows_no_python_types_and_the_version_is_printed(datjax):
    for command, _ in flags(typer.main.get_command(app)):
        shown = datjax(*command.split()[1:], "--help").out
        assert "--help" in shown and not re.search(r"<\w[^>]*>", shown), command
    assert datjax("--version").out == f"datjax {importlib.metadata.version('datjax')}\n"
