"""The number of the stored format, and the one step that brings older files up to it.

Studies and models pass through here as JSON when they are read, so no other module knows a
format's number. Reading changes nothing on disk. To change a format, raise `FORMAT`, add a step
here, and freeze files of the new format in `tests/stored`.
"""

from typing import Any

from datjax import __version__
from datjax.errors import UserError
from datjax.support.former_rules import OF_READING, Former, in_order

FORMAT = 3  # of studies, with their checkpoints, and of saved models

Json = dict[str, Any]

# What a setting was before it existed, wherever its declared default is something else.
VALUES_BEFORE_A_SETTING: Json = {
    "select_step0": True,
    "select_by_loss": False,
    "score_all_rows": False,
    "correct_balance": False,
    "prefer_default": False,
    "relative_eps": False,
}
VALUES_BEFORE_A_FROZEN_SETTING = {"backbone_precision": "float32"}
# The settings that a pretrained network's files now give, by an older one of the same kind of input
VALUES_BEFORE_BESIDE: dict[str, Json] = {
    "image_size": {
        "keep_aspect": False,
        "crop_pct": 0.875,
        "resample": "bilinear",
        "resize_arrays": False,
    },
    "max_tokens": {"prefix": None},
}
# Format 1 kept a model's settings in one dictionary, in which any other name is the algorithm's.
SETTINGS_OF_FORMAT_1 = frozenset(
    {"model", "frozen", "steps", "eval_every", "eval_limit", "holdout", "augment", "balance"}
    | {"average", "swad_tolerance", "precision", "run_seed"}
    | {"width", "depth", "dropout", "glorot", "weights", "batch_norm", "resnet_dropout"}
    | {"image_size", "center_crop", "tint", "grey", "missing_flags"}
)
# A setting that only one kind of input has. The first that a method has tells its kind.
KINDS_BY_SETTING = {
    "image_size": "images",
    "seconds": "audio",
    "max_tokens": "text",
    "missing_flags": "table",
}
READING_OF_FORMAT_2 = Former.LOSSY_IMAGES, Former.TRIMMED_SOUND, Former.GUESSED_CELLS


def migrate_study(content: Json, where: object) -> Json:
    """Return the content of a `study.json` in today's format."""
    format = _checked_format(content, f"The study {where}")
    if format == FORMAT:
        return content
    study: Json = content | {"format": FORMAT, "datasets": {}, "methods": {}}
    began_in = study.pop("first_format", 1)
    for name, dataset in content["datasets"].items():
        methods = content["methods"].get(name, {})
        runs = [run for run in content["runs"] if run["dataset"] == name]
        study["datasets"][name] = _dataset(dataset, methods, runs, format, began_in)
        study["methods"][name] = {label: _method(method) for label, method in methods.items()}
    return study


def migrate_model(header: Json, where: object) -> Json:
    """Return the header of a saved model in today's format."""
    format = _checked_format(header, f"The model {where}")
    if format == FORMAT:
        return header
    card = dict(header["card"])
    if format == 1:
        card["algorithm_settings"] = settings = card["settings"]
        card["settings"] = {name: settings[name] for name in settings.keys() & SETTINGS_OF_FORMAT_1}
    card["preprocessing"] = _preprocessing(card["preprocessing"])
    return header | {"format": FORMAT, "card": card}


def rules_of_edition(reading: int | None) -> tuple[Former, ...]:
    """Return the rules that `reading` stands for, in a study file or in a stored study."""
    return {1: OF_READING, 2: READING_OF_FORMAT_2}.get(reading or FORMAT, ())


def _checked_format(content: Json, what: str) -> int:
    """Return the format's number, and refuse one that is newer than this release's."""
    format = int(content["format"])
    if format > FORMAT:
        raise UserError(
            f"{what} has format {format}, and datjax {__version__} reads up to format {FORMAT}. "
            "Upgrade datjax."
        )
    return format


def _dataset(dataset: Json, methods: Json, runs: list[Json], format: int, began_in: int) -> Json:
    """Name the rules that the data set's runs have followed, and its kind of input."""
    options, rules = dict(dataset.get("options", {})), []
    reading = options.pop("reading", format)
    if began_in == 1:
        rules += [Former.PRECISION_BY_DEVICE, Former.WHOLE_RANGES, Former.PLUGINS_ALONE]
    if any("weights" in method.get("space", ()) for method in methods.values()):
        rules.append(Former.PLAIN_PRETRAINED)
    if dataset.get("benchmark"):
        return dataset | {"options": options, "former_rules": in_order(rules)}

    rules += [*rules_of_edition(reading), Former.LEARNS_FROM_ALL, Former.PLAIN_TABLES]
    is_in_memory = dataset["location"] == "<memory>"
    may_have_groups = "group" in options or is_in_memory or dataset["location"].endswith(".npz")
    if may_have_groups and not all(run.get("apart") for run in runs):
        rules.append(Former.GROUPS_CROSS)
    if "split" in options and any(not (run["test_envs"] or run.get("idle")) for run in runs):
        rules.append(Former.FINAL_TRAINS_ON_TEST)
    settings = {name for method in methods.values() for name in method.get("space", ())}
    kind = next((kind for name, kind in KINDS_BY_SETTING.items() if name in settings), "arrays")
    return dataset | {"options": options, "former_rules": in_order(rules), "kind": kind}


def _method(method: Json) -> Json:
    """Give the method the settings that it is too old to have."""
    space, values = method["space"], dict(VALUES_BEFORE_A_SETTING)
    if space["frozen"]["default"]:
        values |= VALUES_BEFORE_A_FROZEN_SETTING
    for older, before in VALUES_BEFORE_BESIDE.items():
        values |= before if older in space else {}
    added = {name: {"default": value} for name, value in values.items() if name not in space}
    return method | {"space": space | added, "unrecorded": list(added)}


def _preprocessing(form: Json) -> Json:
    """Name the rules by which a model's training files were read."""
    if form["kind"] == "text" and form["table"]:
        table = _preprocessing(form["table"])
        return form | {"table": table, "former_rules": table["former_rules"]}
    if form["kind"] in ("text", "audio"):
        return form | {"former_rules": rules_of_edition(2)}
    if form["kind"] not in ("table", "images"):
        return form
    rest = {key: value for key, value in form.items() if key != "reading"}
    return rest | {"former_rules": rules_of_edition(form.get("reading", 1))}
