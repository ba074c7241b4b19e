"""Refusing a key that names no setting of any run, since a typo would otherwise do nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datjax.algorithms import ALGORITHMS
from datjax.data.kinds import KINDS
from datjax.data.sources import BENCHMARKS
from datjax.errors import UserError
from datjax.models import MODELS
from datjax.study.planning.config import OF_A_DATA_SET, Config, Layer
from datjax.study.store.spec import Method
from datjax.support.names import choose
from datjax.support.plugins import Code, is_code
from datjax.support.settings import declared
from datjax.training.model_spec import find_algorithm
from datjax.training.settings import DataSettings, FrozenSettings, RunSettings


def check_keys(
    file: Config,
    flags: Config,
    config: Config,
    algorithms: Mapping[str, str | Code],
    methods: Mapping[str, Mapping[str, Method]],
    read: Callable[[str], Code],
) -> None:
    """Check that each flag reaches a run. A file may also speak of what the flags leave out."""
    reached: dict[str, dict[str, Any]] = {}
    for label, algorithm in algorithms.items():
        for name in (label, algorithm if isinstance(algorithm, str) else algorithm.name):
            for by_label in methods.values():
                method = next(m for key, m in by_label.items() if label in (key, m.source))
                reached.setdefault(name, {}).update(method.space)
    _require_known([flags], reached)

    hparams = [find_algorithm(algorithm).hparams for algorithm in algorithms.values()]
    of_algorithms = {name for holder in hparams for name in declared(holder)}
    anywhere = _built_in_settings()
    for space in reached.values():
        anywhere |= {name: values for name, values in space.items() if name not in of_algorithms}
    named = [read(name) for name in file.algorithm or () if is_code(name)]
    every = {**ALGORITHMS, **{plugin.name: find_algorithm(plugin) for plugin in named}}
    for label, variant in config.variant.items():
        own = read(variant.algorithm) if is_code(variant.algorithm) else None
        every[label] = find_algorithm(own or choose(variant.algorithm, ALGORITHMS, "algorithm"))
    possible = {name: declared(record.hparams) | anywhere for name, record in every.items()}
    _require_known([file], reached | possible)
    for label, variant in config.variant.items():
        _require_known([variant], {label: possible[label]})
    _check_tags(file, is_for_data=True)
    for variant in config.variant.values():
        _check_tags(variant, is_for_data=False)


def _require_known(layers: Sequence[Layer], settings: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse any key of `layers` that is not among `settings`, which are by algorithm."""
    for target, name in (key for layer in layers for key in layer.keys()):  # noqa: SIM118
        owners = [choose(target, settings, "algorithm")] if target else settings
        choices = sorted({choice for owner in owners for choice in settings[owner]})
        if name not in choices and name in _built_in_settings():
            raise UserError(_not_applying(name, target))
        choose(name, choices, f"setting of {target}:" if target else "setting")


def _built_in_settings() -> dict[str, Any]:
    """Return the settings of runs, of kinds of data and of networks. A study has only some."""
    holders = RunSettings, FrozenSettings, DataSettings, *MODELS.values()
    return {name: setting for holder in holders for name, setting in declared(holder).items()}


def _not_applying(name: str, target: str | None) -> str:
    """Return why a setting that other studies have is refused."""
    if name == "weights":
        return (
            "--weights names the pretrained weights that a network starts from, and this network "
            "has none. To make some rows count more than others, pass --sample-weight COLUMN."
        )
    return (
        f"The setting {name!r} does not apply to {target or 'this study'}, with this kind of data "
        "and this network. Leave it out. With --dry-run and --details, the run lists its settings."
    )


def _check_tags(layer: Layer, is_for_data: bool) -> None:
    """Refuse an unknown name after `on`, and an option of a data set in any other table."""
    for key in OF_A_DATA_SET:
        if getattr(layer, key) and not is_for_data:
            raise UserError(f"A variant or a model cannot set {key}: it serves a whole data set.")
    of_data = [*BENCHMARKS, *KINDS, "digits", "benchmark", "own", "regression"]
    of_networks = [*MODELS, "table-model", "vit", "convnext", "bert", "frozen", "lora"]
    for tag, inner in layer.on.items():
        tag = choose(tag, [*of_data, *of_networks], "name after on:")
        _check_tags(inner, is_for_data and tag in of_data)
