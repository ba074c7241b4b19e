"""The families of pretrained networks: how transformers and timm describe and name each."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from datjax.errors import UserError
from datjax.models import hub
from datjax.models.image_inputs import FILES, ImageInputs, read_image_inputs
from datjax.models.shapes import Backbone, ConvNeXtShape, TextShape, ViTShape
from datjax.models.text_inputs import OF_TRANSFORMER, USUAL_POOLING, read_sentence_fields
from datjax.support.files import user_path

Config = Mapping[str, Any]
WAY_ROUND = "Compute its features elsewhere, and pass them as arrays: an .npz of x, y and domains."


class Family(NamedTuple):
    """A family says how to read a network's config.json, and how to rename its weights."""

    shape: Callable[[Config], ViTShape | TextShape | ConvNeXtShape]
    # From a key in its file to ours: patterns that are replaced in turn. An empty key is not used.
    renamed: Mapping[str, str]


# Each reader has the defaults of transformers, since a config.json may leave those out.


def _transformer_fields(config: Config, eps: float, activation: str = "gelu") -> dict[str, Any]:
    """Read the sizes that every transformer has."""
    return {
        "width": config.get("hidden_size", 768),
        "depth": config.get("num_hidden_layers", 12),
        "heads": config.get("num_attention_heads", 12),
        "hidden": config.get("intermediate_size", 3072),
        "eps": config.get("layer_norm_eps", eps),
        "activation": config.get("hidden_act", activation),
        "qkv_bias": config.get("qkv_bias", True),
    }


def _patch_fields(config: Config, patch: int) -> dict[str, Any]:
    """Read the sizes of a vision transformer's patches and images."""
    return {"patch": config.get("patch_size", patch), "side": config.get("image_size", 224)}


def _vit(config: Config) -> ViTShape:
    return ViTShape(**_transformer_fields(config, 1e-12), **_patch_fields(config, 16))


def _dinov2(config: Config) -> ViTShape:
    fields = _transformer_fields(config, 1e-6)
    fields["hidden"] = int(fields["width"] * config.get("mlp_ratio", 4))
    if config.get("use_swiglu_ffn"):
        fields |= {"activation": "swiglu", "hidden": (fields["hidden"] * 2 // 3 + 7) // 8 * 8}
    return ViTShape(**fields, **_patch_fields(config, 14), layer_scale=True)


def _clip(config: Config) -> ViTShape:
    tower = config.get("vision_config", config)
    projects = config.get("architectures") != ["CLIPVisionModel"]
    fields = _transformer_fields(tower, 1e-5, "quick_gelu") | _patch_fields(tower, 32)
    projection = config.get("projection_dim", 512) if projects else 0
    return ViTShape(**fields, early_norm=True, projection=projection)


def _bert(config: Config, **more: Any) -> TextShape:
    """Read a text encoder's shape. `more` holds what its family does otherwise than BERT."""
    if (kind := config.get("position_embedding_type") or "absolute") != "absolute":
        raise ValueError(f"its positions are {kind}")
    fields = (
        _transformer_fields(config, 1e-12) | {"segments": config.get("type_vocab_size", 2)} | more
    )
    positions = config.get("max_position_embeddings", 512)
    return TextShape(**fields, vocabulary=config["vocab_size"], positions=positions)


def _roberta(config: Config) -> TextShape:
    return _bert(config, first_position=config.get("pad_token_id", 1) + 1)


def _mpnet(config: Config) -> TextShape:
    distances = config.get("relative_attention_num_buckets", 32)
    return _bert(config, first_position=2, segments=0, distances=distances)


def _distilbert(config: Config) -> TextShape:
    names = {"width": "dim", "depth": "n_layers", "heads": "n_heads", "hidden": "hidden_dim"}
    fields = {ours: config[theirs] for ours, theirs in names.items()}
    return _bert(config, **fields, activation=config.get("activation", "gelu"), segments=0)


def _convnext(config: Config) -> ConvNeXtShape:
    depths, widths = TIMM_CONVNEXTS["tiny"]
    return ConvNeXtShape(
        depths=config.get("depths") or depths,
        widths=config.get("hidden_sizes") or widths,
        eps=config.get("layer_norm_eps", 1e-12),
    )


# timm's config.json has only the architecture's name.
TIMM_CONVNEXTS = {
    size: (depths, tuple(width << stage for stage in range(4)))
    for size, depths, width in (
        ("tiny", (3, 3, 9, 3), 96),
        ("small", (3, 3, 27, 3), 96),
        ("base", (3, 3, 27, 3), 128),
        ("large", (3, 3, 27, 3), 192),
        ("xlarge", (3, 3, 27, 3), 256),
    )
}
TIMM_VITS = {"tiny": (192, 12), "small": (384, 12), "base": (768, 12), "large": (1024, 24)}
TIMM = {
    "timm convnext": re.compile(f"convnext_({'|'.join(TIMM_CONVNEXTS)})"),
    "timm vit": re.compile(rf"(?:vit|deit)_({'|'.join(TIMM_VITS)})_patch(\d+)_(\d+)"),
}


def _timm_convnext(config: Config) -> ConvNeXtShape:
    depths, widths = TIMM_CONVNEXTS[config["architecture"].removeprefix("convnext_")]
    return ConvNeXtShape(depths=depths, widths=widths)


def _timm_vit(config: Config) -> ViTShape:
    [(size, patch, side)] = TIMM["timm vit"].findall(config["architecture"])
    width, depth = TIMM_VITS[size]
    heads, hidden = width // 64, 4 * width
    return ViTShape(
        width=width, depth=depth, heads=heads, hidden=hidden, eps=1e-6, patch=patch, side=side
    )


_MLP = {r"intermediate\.dense": "mlp.fc1", r"(\d)\.output\.dense": r"\1.mlp.fc2"}
_BERT = {
    r"^(bert|roberta|mpnet|distilbert)\.": "",
    r"^(pooler|cls|lm_head|qa_outputs|pre_classifier|vocab_\w+)\..*|.*_ids$": "",
    r"LayerNorm\.gamma": "LayerNorm.weight",
    r"LayerNorm\.beta": "LayerNorm.bias",
    r"attention\.self": "attention.attention",
    r"attention\.(output\.)?LayerNorm": "norm1",
    r"output\.LayerNorm": "norm2",
    **_MLP,
}


def _attention_renaming(pattern: str, output: str) -> dict[str, str]:
    """Return the renaming of attention's four projections.

    `pattern` names a projection, with {} for its letter. `output` stands there for the last one.
    """
    own = {name[0]: f"attention.attention.{name}." for name in ("query", "key", "value")}
    own[output] = "attention.output.dense."
    return {pattern.format(letter): name for letter, name in own.items()}


_CLIP = Family(
    _clip,
    {
        r"^(text_|logit_scale).*|.*_ids$": "",
        r"^vision_model\.": "",
        r"class_embedding": "cls_token",
        r"patch_embedding\.": "patch_embeddings.projection.",
        r"position_embedding\.weight": "position_embeddings",
        r"^pre_layrnorm": "early_norm",
        r"^post_layernorm": "layernorm",
        r"encoder\.layers": "encoder.layer",
        r"layer_norm(\d)": r"norm\1",
        **_attention_renaming(r"self_attn\.{}_proj\.", "out"),
    },
)
FAMILIES = {
    "vit": Family(
        _vit,
        {
            r"^vit\.": "",
            r"^pooler\..*": "",
            "layernorm_before": "norm1",
            "layernorm_after": "norm2",
            **_MLP,
        },
    ),
    "dinov2": Family(_dinov2, {r"^dinov2\.": "", "weights_in": "fc1", "weights_out": "fc2"}),
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
    "convnext": Family(
        _convnext,
        {
            r"^convnext\.": "",
            r"^embeddings\.patch_embeddings": "stem.0",
            r"^embeddings\.layernorm": "stem.1",
            r"^layernorm": "head.norm",
            r"^encoder\.": "",
            r"downsampling_layer": "downsample",
            r"\.layers\.": ".blocks.",
            "dwconv": "conv_dw",
            "layernorm": "norm",
            "pwconv": "mlp.fc",
            "layer_scale_parameter": "gamma",
        },
    ),
    "bert": Family(_bert, _BERT),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), Family(_roberta, _BERT)),
    "mpnet": Family(_mpnet, _BERT | _attention_renaming(r"attention\.attn\.{}\.", "o")),
    "distilbert": Family(
        _distilbert,
        {
            **_BERT,
            r"^transformer": "encoder",
            "sa_layer_norm": "norm1",
            "output_layer_norm": "norm2",
            r"ffn\.lin": "mlp.fc",
            **_attention_renaming(r"attention\.{}_lin\.", "out"),
        },
    ),
    "timm convnext": Family(_timm_convnext, {r"^head\.fc\..*": ""}),
    "timm vit": Family(
        _timm_vit,
        {
            r"^head\..*": "",
            r"^cls_token": "embeddings.cls_token",
            r"^pos_embed": "embeddings.position_embeddings",
            r"^patch_embed\.proj": "embeddings.patch_embeddings.projection",
            r"^norm\.": "layernorm.",
            r"^blocks": "encoder.layer",
            r"attn\.proj": "attention.output.dense",
            r"attn\.qkv": "attention.attention.qkv",
        },
    ),
}


def read_backbone(name: str, is_plain: bool = False) -> Backbone:
    """Describe the network of a name from `hub_name`, without reading its weights.

    `is_plain` is the former rule, which ignores most that the files say of inputs and outputs.
    """
    source = name.removeprefix(hub.PREFIX)
    return (_describe if Path(source).is_absolute() else _describe_repository)(source, is_plain)


def _describe(source: str, is_plain: bool) -> Backbone:
    """Describe the network in a folder or repository, from its config.json."""
    config = hub.read_json(source, hub.CONFIG)
    kind = str(config.get("architecture") or config.get("model_type"))
    family = next((name for name, names in TIMM.items() if names.fullmatch(kind)), kind)
    if family not in FAMILIES:
        raise UserError(
            f"{source} has the architecture {kind!r}, and datjax knows: {', '.join(FAMILIES)}. "
            f"{WAY_ROUND}"
        )
    with _or_refused(f"build the {kind} of {source}"):
        shape = FAMILIES[family].shape(config)
        if isinstance(shape, TextShape):
            if config.get("is_decoder") and not is_plain:
                raise ValueError("it is a decoder")
            fields = (_plain_sentence_fields if is_plain else read_sentence_fields)(source)
            shape = TextShape(**shape.model_dump() | fields)
            return Backbone(source=source, family=family, shape=shape)
        fields = (_plain_image_fields if is_plain else _image_fields)(source, config)
        return Backbone(source=source, family=family, shape=shape, **fields)


_describe_repository = functools.cache(_describe)  # a folder is read each time, since it may change


@contextlib.contextmanager
def _or_refused(aim: str) -> Iterator[None]:
    """Refuse a model whose files, as the block reads them, say what cannot be followed."""
    try:
        yield
    except UserError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        first = error.errors()[0] if isinstance(error, pydantic.ValidationError) else None
        cause = f"its {first['loc'][0]} is {first['input']!r}" if first else error
        raise UserError(f"Cannot {aim}: {cause}. {WAY_ROUND}") from None


def inputs_of_weights(weights: str) -> ImageInputs | None:
    """Return how a folder or repository of weights takes images, or None if no file says."""
    if not (user_path(weights).is_dir() or hub.is_repository(weights)):
        return None
    with _or_refused(f"prepare images for {weights}"):
        try:
            return read_image_inputs(weights, hub.read_json(weights, hub.CONFIG))
        except hub.Absent as absent:
            if not absent.is_sure:
                raise
            return None


def _image_fields(source: str, config: Config) -> dict[str, Any]:
    """Read the size of a network's images, and how they are normalised."""
    size, _, pixels = read_image_inputs(source, config)
    return {"mean": pixels.mean, "std": pixels.std, "image_size": size}


# The files as `Former.PLAIN_PRETRAINED` reads them


def _plain_image_fields(source: str, config: Config) -> dict[str, Any]:
    if timm := config.get("pretrained_cfg"):
        return {"mean": timm["mean"], "std": timm["std"], "image_size": timm["input_size"][-1]}
    processor = hub.read_json(source, FILES[1])
    size = processor.get("crop_size") if processor.get("do_center_crop") else processor.get("size")
    side = min(filter(None, size.values())) if isinstance(size, Mapping) else size or 224
    if not processor.get("do_normalize", True):
        return {"mean": (0, 0, 0), "std": (1, 1, 1), "image_size": side}
    return {"mean": processor["image_mean"], "std": processor["image_std"], "image_size": side}


def _plain_sentence_fields(source: str) -> dict[str, Any]:
    if not (pooling := hub.optional_json(source, f"{USUAL_POOLING}/{hub.CONFIG}")):
        return {}
    modes = [key.split("_")[2] for key in pooling if "pooling_mode_" in key and pooling[key]]
    return {
        "pooling": pooling.get("pooling_mode") or " and ".join(modes),
        "most_tokens": hub.optional_json(source, OF_TRANSFORMER).get("max_seq_length"),
    }
