"""What users' programs rely on. `public.json` lists it, so that no change to it is an accident."""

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
from datjax.models import MODELS, Ensemble
from datjax.models.layers import GlobalPool
from datjax.study.planning.config import Config, preset_summaries
from datjax.study.planning.spaces import DataSettings
from datjax.support.messages import SWITCHES
from datjax.support.settings import declared
from datjax.training.settings import RunSettings

PINNED = Path(__file__).with_name("public.json")


def parameters(function):
    if not callable(function) or function in (datjax.UserError, GlobalPool, Ensemble):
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


def test_the_public_surface_is_pinned():
    assert surface() == json.loads(PINNED.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("datjax.objectives", {"flax", "orbax", "tensorflow_datasets", "matplotlib"}),
        ("datjax.identities", {"flax", "equinox", "orbax", "pandas", "pydantic"}),  # and the steps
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


def test_a_message_for_python_knows_every_flag_that_takes_no_value():
    commands = typer.main.get_command(app).commands.values()
    flags = (option for command in commands for option in command.params)
    assert {option.name for option in flags if getattr(option, "is_flag", False)} == SWITCHES
