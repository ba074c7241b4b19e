"""Finding pretrained weights, and reading them from a safetensors file that PyTorch wrote.

The networks' modules carry PyTorch's names, so a variable's path spells its key in the file.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import load_file

from datjax.errors import UserError
from datjax.files import user_path

FILE_NAME = "model.safetensors"
REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
NOT_FOR_FEATURES = re.compile(r"(fc|classifier)\..*|.*\.(num_batches_tracked|mask_token)")


def find_weights(source: str) -> Path:
    """The file that `source` names: itself, a folder's model.safetensors, or a hub repository's."""
    path = user_path(source)
    if path.is_dir():
        path /= FILE_NAME
    elif path.suffix.lower() in PICKLE_SUFFIXES:
        raise UserError(
            f"{source} names a PyTorch pickle, and only safetensors files are read. Convert it: "
            "safetensors.torch.save_file(torch.load(OLD, weights_only=True), 'model.safetensors')."
        )
    elif not path.exists() and path.suffix != ".safetensors" and REPOSITORY_ID.fullmatch(source):
        return _download(source)
    if not path.is_file():
        raise UserError(
            f"There is no weights file {path}. Give a safetensors file, a folder that holds "
            f"{FILE_NAME}, or a Hugging Face repository such as timm/resnet18.a1_in1k."
        )
    return path


def _download(repository: str) -> Path:
    import huggingface_hub as hub

    try:
        if isinstance(cached := hub.try_to_load_from_cache(repository, FILE_NAME), str):
            return Path(cached)
        # Without a network this fails at once, where the download retries for over 20 seconds.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, FILE_NAME))
        return Path(hub.hf_hub_download(repository, FILE_NAME))
    except Exception as error:  # the hub's errors and its HTTP client's share no narrower base
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"{repository} is no local file, and its {FILE_NAME} could not be fetched from the "
            f"Hugging Face hub ({cause}). Check the name and the connection, or download the file "
            "elsewhere and pass it as --weights FILE."
        ) from error


def load_pretrained(variables: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A featurizer's `variables`, filled from the file. Only their shapes are read."""
    tensors = _read(path)
    leaves = flatten_dict(variables)
    keys = {place: _torch_key(place) for place in leaves}

    def misfit(problem: str) -> UserError:
        return UserError(
            f"The weights in {path} do not fit this model: {problem}. Choose the model that they "
            "were trained for. ResNets need torchvision's key names, and DINOv2 transformers'."
        )

    if missing := set(keys.values()) - set(tensors):
        raise misfit(f"the file lacks {_some(missing)}")
    if unused := set(tensors) - set(keys.values()):
        raise misfit(f"the model has no place for {_some(unused)}")

    loaded = {}
    for place, leaf in leaves.items():
        stored = tensors[keys[place]]
        value = _as_kernel(stored, leaf.shape) if place[-1] == "kernel" else stored
        if value.shape != leaf.shape:
            raise misfit(f"{keys[place]} has the wrong shape, {stored.shape}")
        loaded[place] = np.ascontiguousarray(value, np.float32)
        if not np.isfinite(loaded[place]).all():
            raise UserError(f"In {path}, {keys[place]} is not finite. Use other weights.")
    return {collection: {} for collection in variables} | unflatten_dict(loaded)


def _read(path: Path) -> dict[str, np.ndarray]:
    """The backbone's tensors. A DINOv2 saved with a classifier has a prefix on its keys."""
    try:
        tensors = load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"Cannot read {path}: it is damaged or is no safetensors file ({error}). "
            "Download or convert it again."
        ) from error
    return {
        key.removeprefix("dinov2."): tensor
        for key, tensor in tensors.items()
        if not NOT_FOR_FEATURES.fullmatch(key)
    }


def _torch_key(place: tuple[str, ...]) -> str:
    _collection, *modules, leaf = place
    return ".".join([*modules, LEAF_NAMES.get(leaf, leaf)])


def _as_kernel(weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """PyTorch's `[out, in, *window]` as `[*window, in, out]`."""
    if weight.ndim != 4:
        return weight.T
    kernel = weight.transpose(2, 3, 1, 0)
    return with_channels(kernel, shape[-2]) if kernel.shape[2] == 3 else kernel


def with_channels(kernel: Any, count: int) -> Any:
    """A convolution of RGB images serves any channel count: channel i copies channel i mod 3."""
    return kernel[:, :, np.arange(count) % kernel.shape[2]]


def _some(keys: set[str]) -> str:
    first = min(keys)
    return first if len(keys) == 1 else f"{first} and {len(keys) - 1} more"
