"""Finding pretrained weights, and reading them from safetensors files.

A variable's path spells its key in the file, after any renaming that its family needs.
"""

import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import load_file

from datjax.errors import UserError
from datjax.models.hub import Absent, find_file, is_repository, read_json
from datjax.models.transformer import LORA
from datjax.support.files import user_path

FILE_NAME = "model.safetensors"
INDEX = f"{FILE_NAME}.index.json"  # lists the files of a model that is stored in several
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
LEAF_NAMES = dict.fromkeys(("kernel", "scale", "embedding"), "weight")
LEAF_NAMES |= {"mean": "running_mean", "var": "running_var"}
SPARE = re.compile(r"(fc|head|classifier)\..*|.*\.(num_batches_tracked|mask_token)")
# Of the featurizer's keys: in a frozen model of datjax, in any other, and in Flax's variables
STARTS = [
    re.compile(rf"^{start}\.")
    for start in (
        r"backbone\.(params|batch_stats)",
        r"(params|stats)\.featurizer",
        "(params|batch_stats)",
    )
]


def find_weights(source: str) -> Path:
    """Return the file that `source` names: itself, or a folder's or repository's weights.

    Where those are stored in several files, this is their index.
    """
    path = user_path(source)
    if path.is_dir():
        is_sharded = (path / INDEX).exists() and not (path / FILE_NAME).exists()
        path /= INDEX if is_sharded else FILE_NAME
    elif path.suffix.lower() in PICKLE_SUFFIXES:
        raise UserError(
            f"{source} names a PyTorch pickle, and only safetensors files are read. Convert it: "
            "safetensors.torch.save_file(torch.load(OLD, weights_only=True), 'model.safetensors')."
        )
    elif is_repository(source):
        return _download(source)
    if not path.is_file():
        raise UserError(
            f"There is no weights file {path}. Give a safetensors file, a folder that holds "
            f"{FILE_NAME}, or a Hugging Face repository such as timm/resnet18.a1_in1k."
        )
    return path


def _download(repository: str) -> Path:
    """Download a repository's weights, and return their file or their index."""
    try:
        return find_file(repository, FILE_NAME)
    except Absent as absent:
        try:
            index = find_file(repository, INDEX)
        except Absent:
            raise absent from None
    for shard in weight_files(index):
        find_file(repository, shard.name)  # which puts it beside the index
    return index


def find_parts(source: str, folders: Sequence[str]) -> tuple[Path, ...]:
    """Return the weights of layers that lie in `folders`. A single file must hold those itself."""
    if user_path(source).is_file():
        return ()
    return tuple(find_file(source, f"{folder}/{FILE_NAME}") for folder in folders)


def weight_files(path: Path) -> list[Path]:
    """Return the files that hold the weights: `path` itself, or the shards that it lists."""
    if path.name != INDEX:
        return [path]
    names = read_json(str(path.parent), INDEX).get("weight_map")
    if not isinstance(names, dict):
        raise UserError(f"Cannot read {path}: it has no weight_map. Download it again.")
    return sorted({path.parent / Path(str(name)).name for name in names.values()})


def load_pretrained(
    variables: Mapping[str, Any],
    path: Path,
    renamed: Mapping[str, str] = {},
    parts: Sequence[Path] = (),
) -> dict[str, Any]:
    """Fill a featurizer's `variables` from the file. Only their shapes are read.

    `renamed` is a family's. LoRA's parameters are None where the file has none: they start fresh.
    The keys in each of the further files `parts` begin with the name of its folder.
    """
    tensors = _read_tensors(path, renamed)
    for part in parts:
        tensors |= {f"{part.parent.name}.{key}": v for key, v in _read_tensors(part, {}).items()}
    leaves = flatten_dict(variables)
    keys = {place: _key_in_file(place, tensors) for place in leaves}
    new = {p: None for p, key in keys.items() if f".{LORA}" in key and key not in tensors}
    keys = {place: key for place, key in keys.items() if place not in new}

    def misfit(problem: str) -> UserError:
        return UserError(
            f"The weights in {path} do not fit this model: {problem}. Choose the model that they "
            "were trained for. A key is the path of a parameter, as Flax or PyTorch spells it."
        )

    if missing := set(keys.values()) - set(tensors):
        raise misfit(f"the file lacks {_abbreviate(missing)}")
    if unused := {key for key in tensors.keys() - set(keys.values()) if not SPARE.fullmatch(key)}:
        raise misfit(f"the model has no place for {_abbreviate(unused)}")

    loaded = {}
    for place, key in keys.items():
        leaf, stored = leaves[place], tensors[key]
        is_turned = place[-1] == "kernel" and key.endswith("weight")
        value = _as_kernel(stored, leaf.shape) if is_turned else stored
        if np.squeeze(value).shape != tuple(size for size in leaf.shape if size != 1):
            raise misfit(f"{key} has the wrong shape, {stored.shape}")
        loaded[place] = np.ascontiguousarray(value, _stored_type(leaf)).reshape(leaf.shape)
        if not np.isfinite(loaded[place]).all():
            raise UserError(f"In {path}, {key} is not finite. Use other weights.")
    return {collection: {} for collection in variables} | unflatten_dict(loaded | new)


def _read_tensors(path: Path, renamed: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Read the featurizer's tensors, under the keys that `renamed` gives them."""
    tensors: dict[str, np.ndarray] = {}
    for file in weight_files(path):
        try:
            tensors |= load_file(file)
        except (SafetensorError, OSError) as error:
            raise UserError(
                f"Cannot read {file}: it is damaged or is no safetensors file ({error}). "
                "Download or convert it again."
            ) from error
    by_key: dict[str, np.ndarray] = {}
    for key, tensor in _featurizer_of(tensors).items():
        for pattern, replacement in renamed.items():
            key = re.sub(pattern, replacement, key)
        if renamed and ".qkv." in key:  # timm keeps the three in one
            parts = zip(("query", "key", "value"), np.split(tensor, 3), strict=True)
            by_key |= {key.replace("qkv", name): part for name, part in parts}
        elif key:
            by_key[key] = tensor
    return by_key


def _featurizer_of(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the featurizer's tensors, with dots in their keys and without Flax's collections."""
    dotted = {key.replace("/", "."): tensor for key, tensor in tensors.items()}
    for start in STARTS:
        if any(map(start.match, dotted)):
            return {start.sub("", key): value for key, value in dotted.items() if start.match(key)}
    return dotted


def _key_in_file(place: tuple[Any, ...], keys: Container[str]) -> str:
    """Spell a variable's key as Flax does if the file has that, and otherwise as PyTorch does."""
    _collection, *modules, leaf = (str(part).replace("/", ".") for part in place)
    flax = ".".join([*modules, leaf])
    return flax if flax in keys else ".".join([*modules, LEAF_NAMES.get(leaf, leaf)])


def _as_kernel(weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Turn PyTorch's `[out, in, *window]` into `[*window, in, out]`."""
    kernel = np.moveaxis(weight, (0, 1), (-1, -2)) if weight.ndim > 1 else weight
    is_rgb = kernel.ndim == len(shape) == 4 and kernel.shape[2] == 3
    return with_channels(kernel, shape[-2]) if is_rgb else kernel


def with_channels(kernel: Any, count: int) -> Any:
    """Fit a kernel for RGB to any number of channels: channel i copies channel i mod 3."""
    return kernel[:, :, np.arange(count) % kernel.shape[2]]


def _stored_type(leaf: Any) -> np.dtype:
    """Return float32, unless the variable is an integer, such as a counter of an NNX module."""
    return leaf.dtype if np.issubdtype(leaf.dtype, np.integer) else np.dtype(np.float32)


def _abbreviate(keys: set[str]) -> str:
    """Name the first of the keys, and count the others."""
    first = min(keys)
    return first if len(keys) == 1 else f"{first} and {len(keys) - 1} more"
