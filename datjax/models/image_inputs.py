"""What a pretrained network's files say of its images, as transformers and timm read them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

import numpy as np

from datjax.data.domains import IMAGENET, Pixels
from datjax.data.kinds.images.framing import Framing, Resample
from datjax.models import hub

Config = Mapping[str, Any]
FILES = "processor_config.json", "preprocessor_config.json"
FILTERS = get_args(Resample)

# The defaults of each image processor in transformers, since its file may leave those out
_VIT = {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5, "default_to_square": True}
_CROPPING = {"resample": 3, "do_center_crop": True}
_CLIP = _CROPPING | {
    "size": 224,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
PROCESSORS: dict[str, dict[str, Any]] = {
    "vit": _VIT,
    "deit": _VIT | _CROPPING | {"size": 256},
    "clip": _CLIP,
    "bit": _CLIP,
    "convnext": _VIT | {"size": 384, "resample": 3, "default_to_square": False},
}
USUAL_PROCESSORS = {"dinov2": "bit", "clip_vision_model": "clip"}  # where no family has its name
USUAL_CROP, CONVNEXT_SQUASHES_FROM = 224, 384  # pixels


class ImageInputs(NamedTuple):
    """The side of a network's images, how a picture is fitted to it, and how it is normalised."""

    size: int
    framing: Framing
    pixels: Pixels = IMAGENET


def centre_of(size: int, resized: int, keep_aspect: bool = True) -> Framing:
    """Return the framing that resizes bicubically to `resized`, and keeps the central `size`."""
    if resized < size:
        raise ValueError(f"its crop of {size} pixels exceeds its images of {resized}")
    if resized == size and not keep_aspect:
        return Framing(resample="bicubic")
    return Framing(keep_aspect, center_crop=True, crop_pct=size / resized, resample="bicubic")


def read_image_inputs(source: str, config: Config) -> ImageInputs:
    """Read how a network takes images. What cannot be followed raises a `ValueError`."""
    if timm := config.get("pretrained_cfg"):
        return _of_timm(timm)
    try:
        written = hub.read_json(source, FILES[0]).get("image_processor")
    except hub.Absent:
        written = None
    written = written or hub.read_json(source, FILES[1])
    family = str(config.get("model_type"))
    named = written.get("image_processor_type") or written.get("feature_extractor_type") or ""
    name = named.partition("ImageProcessor")[0].removesuffix("FeatureExtractor").lower()
    name = name or USUAL_PROCESSORS.get(family, family)
    if name not in PROCESSORS:
        raise ValueError(f"its image processor is {named or name}")
    processor = PROCESSORS[name] | {key: v for key, v in written.items() if v is not None}
    size, framing = _geometry(processor, is_convnext=name == "convnext")
    framing = framing._replace(resample=FILTERS[processor["resample"]])
    return ImageInputs(size, framing, _statistics(processor))


def _of_timm(timm: Config) -> ImageInputs:
    """Read the evaluation transform from timm's `pretrained_cfg`."""
    size, mode = _side(timm["input_size"][1:]), timm.get("crop_mode") or "center"
    if mode not in ("center", "squash"):
        raise ValueError(f"its crop_mode is {mode}")
    framing = centre_of(size, int(size / (timm.get("crop_pct") or 0.875)), mode == "center")
    resample = FILTERS[FILTERS.index(timm.get("interpolation", "bicubic"))]
    pixels = Pixels(tuple(timm["mean"]), tuple(timm["std"]))
    return ImageInputs(size, framing._replace(resample=resample), pixels)


def _geometry(processor: Config, is_convnext: bool) -> tuple[int, Framing]:
    """Return the side of an image processor's output, and how it gets there."""
    size, side = processor["size"], _side(processor["size"])
    if not processor.get("do_resize", True) or processor.get("do_pad"):
        raise ValueError("its image processor pads images, or leaves them in any size")
    if is_convnext and side < CONVNEXT_SQUASHES_FROM:
        return side, centre_of(side, int(side / processor.get("crop_pct", 0.875)))
    if isinstance(size, int):
        keep_aspect = not processor.get("default_to_square")
    else:
        keep_aspect = isinstance(size, Mapping) and bool(size.get("shortest_edge"))
    crop_size = processor.get("crop_size", min(side, USUAL_CROP))
    cropped = _side(crop_size) if processor.get("do_center_crop") else side
    return cropped, centre_of(cropped, side, keep_aspect and not is_convnext)


def _side(size: Any) -> int:
    """Return the one side that a size gives, however it is written."""
    sides = set(filter(None, size.values() if isinstance(size, Mapping) else np.ravel(size)))
    if len(sides) != 1:
        raise ValueError(f"its images are not square, but {size}")
    return int(sides.pop())


def _statistics(processor: Config) -> Pixels:
    """Return the mean and deviation of each channel, for pixels that run from 0 to 1."""
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    written = processor["image_mean"], processor["image_std"]
    mean, std = (
        tuple((np.broadcast_to(values, 3) / (255 * factor)).tolist())
        for values in (written if processor.get("do_normalize", True) else (0, 1))
    )
    return Pixels(mean, std)
