"""From layers of settings to the values that one method takes on one data set."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from datjax.algorithms.base import HParams
from datjax.data.kinds.images.framing import Framing
from datjax.data.sources import Source
from datjax.errors import UserError
from datjax.models import MODELS, Transformer, hub
from datjax.study.options import FLAGGED_SETTINGS
from datjax.study.planning.config import Key, Layer, parse
from datjax.study.store.spec import CODE_SETTINGS
from datjax.support.former_rules import Former, FormerRules
from datjax.support.names import choose, normalise_name
from datjax.support.plugins import Code, is_code
from datjax.support.settings import Distribution, Range, Setting, Value, declared
from datjax.training.networks import Network, as_network, find_network
from datjax.training.settings import DataSettings, RunSettings

# An algorithm owns any name that it declares, unless that has a flag, is the network's, or is here.
READ_BY_THE_STUDY = "eval_every", "eval_limit", "holdout", "precision", "run_seed"
RADIUS = {"eps", "alpha"}
# The recommended model gives way to a user who names another, or one of these settings.
OF_ANOTHER_MODEL = {"images": {"weights", "augment"}, "other": {"width", "depth", "glorot"}}
# The tables of a layer, in the order in which they apply, and the parts of a `Range` that each sets
PARTS = {
    "search": ["search"],
    "default": ["default"],
    "grid": ["default", "search"],
    "set": ["default", "search"],
}


class Layers(NamedTuple):
    """The layers of settings, by who gives them, in the order in which they apply."""

    # The first two leave alone what an algorithm declares for itself.
    defaults: Sequence[Layer]
    presets: Sequence[Layer]
    users: Sequence[Layer]


class Space(NamedTuple):
    """The values that one method's settings can take, once the layers are applied."""

    settings: Mapping[str, Setting]
    ranges: dict[str, Range]
    grid: dict[str, tuple[Value, ...]]
    follows: dict[str, str]
    given: set[str]  # as in `Method`

    def renamed(self, stored: Callable[[Value], Value]) -> "Space":
        """Return a copy with the user's own code under the names that a study gives it."""
        ranges, grid = dict(self.ranges), dict(self.grid)
        for key in sorted(CODE_SETTINGS):
            default, *choices = map(stored, ranges[key].named)
            search = ranges[key].search
            ranges[key] = Range(default, search and Distribution(search.kind, tuple(choices)))
            if key in grid:
                grid[key] = tuple(map(stored, grid[key]))
        return self._replace(ranges=ranges, grid=grid)

    def few(self) -> dict[str, tuple[Value, ...]]:
        """Return a few values of each static setting's range, since each costs a compilation."""
        return {
            name: tuple(dict.fromkeys(map(setting.from_draw, search.few())))
            for name, setting in self.settings.items()
            if setting.static and (search := self.ranges[name].search) and search.kind != "choice"
        }


def data_tags(source: Source) -> list[str]:
    """Return the names by which an `on` table can reach this data set."""
    if source.benchmark:
        return [source.kind.name, "benchmark", source.name]
    further = {"npz": source.of_arrays, "regression": source.regression}
    return [source.kind.name, "own", *(tag for tag, applies in further.items() if applies)]


def applying(layers: Iterable[Layer], tags: Sequence[str]) -> Iterator[Layer]:
    """Yield each layer, followed by those of its `on` tables that one of `tags` names."""
    wanted = set(map(normalise_name, tags))
    for layer in layers:
        yield layer
        yield from applying(
            (part for tag, part in layer.on.items() if normalise_name(tag) in wanted), tags
        )


def data_settings(source: Source) -> dict[str, Setting]:
    """Return the settings of reading that apply to this data set."""
    names = {*source.kind.settings, *source.settings}
    return {name: setting for name, setting in declared(DataSettings).items() if name in names}


def resolve(
    source: Source,
    hparams: type[HParams],
    names: Sequence[str],
    layers: Layers,
    read: Callable[[str], Code],
    former_rules: FormerRules,
) -> Space:
    """Apply the layers to one method's settings on one data set.

    A key can single out the method by any of `names`: its algorithm's name, or its label.
    """
    # The model decides which other settings there are, and which `on` tables apply.
    common, own = declared(HParams), declared(hparams)
    model, frozen, tags = _network(source, names, layers, own.keys())
    network = as_network(read(model)) if is_code(model) else find_network(model, {}, former_rules)
    network.check_reads(source.kind, model)
    of_model = network.settings(frozen, own.keys())
    others = declared(RunSettings) | of_model | data_settings(source)
    if taken := own.keys() & others.keys() & {*FLAGGED_SETTINGS, *READ_BY_THE_STUDY, *of_model}:
        raise UserError(f"{names[0]} cannot name a setting {min(taken)}: every run has that one.")
    # The defaults and the presets leave alone what an algorithm or a user's network declares.
    kept = [name for name, setting in own.items() if setting != common.get(name)]
    kept += network.fields(frozen, own.keys())
    tags += [network.tag, "frozen"] if frozen else [network.tag]
    settings = own | others | own
    asked = _apply(settings, kept, names, layers, tags)
    weights = str(asked.ranges.get("weights", Range(None)).default or "")
    # timm ends a name with the recipe of its pretraining, which decides the rate that suits it.
    tags += re.findall(r"\.(\w+_in1k)\b", weights)
    defaults = {"image_size": network.image_size} if network.image_size else {}
    if Former.PLAIN_PRETRAINED not in former_rules:
        defaults |= network.text_defaults()
        # A preset or a benchmark squashes its images, as DomainBed does.
        if weights and not (source.benchmark or layers.presets):
            defaults |= _image_defaults(network, weights, asked, source.of_arrays and not frozen)
    of_files = parse(Layer, {"default": defaults}, model)
    layers = layers._replace(defaults=[*layers.defaults, of_files])
    space = _apply(settings, kept, names, layers, tags)
    has_radius = layers.presets or RADIUS & {part.partition(".")[0] for part in space.given}
    if source.kind.name in ("table", "arrays") and not (frozen or has_radius):
        space = _apply(settings, kept, names, layers, [*tags, "measured-radius"])
    space.ranges.update(model=Range(model), frozen=Range(frozen))
    return space


def _image_defaults(
    network: Network, weights: str, asked: Space, trains_on_arrays: bool
) -> dict[str, Any]:
    """Return the settings that prepare images as the network's pretrained weights expect them."""
    if trains_on_arrays and network.patch == 1:
        return {}  # a ResNet gets used to any size, and small arrays are far cheaper
    if all(f"{name}.default" in asked.given for name in ("image_size", *Framing._fields)):
        return {"resize_arrays": True}  # and the hub need not be asked
    if not (inputs := network.image_inputs(weights)):
        return {}
    return {"image_size": inputs.size, "resize_arrays": True, **inputs.framing._asdict()}


def _network(
    source: Source, names: Sequence[str], layers: Layers, algorithm_settings: Set[str]
) -> tuple[str, bool, list[str]]:
    """Return the model's name, whether it is frozen, and the tags that apply so far."""
    tags, settings = data_tags(source), declared(RunSettings)
    asked = {
        normalise_name(key)
        for layer in applying(layers.users, tags)
        for _, (_, key), _ in _entries(layer)
    }
    if "lora_rank" not in algorithm_settings:
        rank = _apply({"lora_rank": declared(Transformer)["lora_rank"]}, (), names, layers, tags)
        values = rank.ranges["lora_rank"]
        ranks = rank.grid.get("lora_rank") or (values.default,)
        searches_zero = values.search and values.search.covers(0)
        if searches_zero or (0 in ranks and (any(ranks) or values.search)):
            raise UserError("lora_rank=0 trains all weights, at another rate. Make it a variant.")
        if any(ranks):
            tags.append("lora")
    is_images = source.kind.name == "images"
    gives_way = asked & {"model", *OF_ANOTHER_MODEL["images" if is_images else "other"]}
    for extra in ([] if gives_way else ["recommended"], []):
        space = _apply(
            {n: settings[n] for n in ("model", "frozen")}, (), names, layers, tags + extra
        )
        model, frozen = str(space.ranges["model"].default), bool(space.ranges["frozen"].default)
        if frozen or "lora" in tags or not is_images:  # or else the user wants to fine-tune
            break
    if space.grid or any(values.search for values in space.ranges.values()):
        raise UserError("model and frozen cannot be searched. Make a variant for each value.")
    return model_name(model), frozen, tags


def model_name(model: str) -> str:
    """Spell a model as a study stores it. A built-in name wins over a folder, unless `./mlp`."""
    if is_code(model):
        return model
    is_built_in = normalise_name(model) in map(normalise_name, MODELS)
    return (not is_built_in and hub.hub_name(model)) or choose(model, MODELS, "model")


def _apply(
    settings: Mapping[str, Setting],
    kept: Sequence[str],
    names: Sequence[str],
    layers: Layers,
    tags: Sequence[str],
) -> Space:
    """Apply the layers to `settings`. Only a user, or a key with a target, changes the `kept`."""
    space = Space(settings, {}, {}, {}, set())
    spelling = {normalise_name(name): name for name in settings}
    meant = set(map(normalise_name, names))

    def current(name: str) -> Range:
        setting = settings[name]
        if name in space.ranges:
            return space.ranges[name]
        if setting.like:
            return current(setting.like)
        return Range(setting.parse(setting.default), setting.search)

    for group in (layers.defaults, layers.presets, layers.users):
        for layer in applying(group, tags):
            for how, (target, key), value in _entries(layer):
                name = spelling.get(normalise_name(key))
                reaches = (
                    normalise_name(target) in meant
                    if target
                    else group is layers.users or name not in kept
                )
                if name and reaches:
                    space.ranges[name] = _changed(settings[name], current(name), how, value)
                    space.grid.pop(name, None)
                    if group is not layers.defaults:
                        space.given.update(f"{name}.{part}" for part in PARTS[how])
                    if how == "grid":
                        space.grid[name] = tuple(dict.fromkeys(map(settings[name].parse, value)))
    untouched = (setting for name, setting in settings.items() if name not in space.ranges)
    follows = {s.name: s.like for s in untouched if s.like and s.like in space.grid}
    return space._replace(ranges={name: current(name) for name in settings}, follows=follows)


def _entries(layer: Layer) -> list[tuple[str, Key, Any]]:
    """List a layer's entries. A key for one algorithm comes last, and so overrides one for all."""
    entries = [(how, key, value) for how in PARTS for key, value in getattr(layer, how).items()]
    return sorted(entries, key=lambda entry: entry[1][0] is not None)


def _changed(setting: Setting, before: Range, how: str, value: Any) -> Range:
    """Return a setting's range after one entry of the table that `how` names."""
    if how == "default":
        return dataclasses.replace(before, default=setting.parse(value))
    if how != "search":
        return Range(setting.parse(value[0] if how == "grid" else value))
    search = setting.parse_search(value)
    if search.covers(before.default):
        return Range(before.default, search)
    # Draw 0 competes with the others, so it should not lie outside what was asked for.
    return Range(setting.from_draw(search.at(0.5)), search)
