"""The families of pretrained networks: how transformers and timm describe and name each."""

import functools
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from datjax.errors import UserError
from datjax.models import hub
from datjax.models.shapes import Backbone, ConvNeXtShape, TextShape, ViTShape

log = logging.getLogger(__name__)
Config = Mapping[str, Any]
WAY_ROUND = "Compute its features elsewhere, and pass them as arrays: an .npz of x, y and domains."


class Family(NamedTuple):
    shape: Callable[[Config], ViTShape | TextShape | ConvNeXtShape]
    # From a key in its file to ours: patterns that are replaced in turn. An empty key is not used.
    renamed: Mapping[str, str]


# Each reader has the defaults of transformers, since a config.json may leave those out.


def _transformer(config: Config, eps: float, activation: str = "gelu") -> dict[str, Any]:
    return {
        "width": config.get("hidden_size", 768),
        "depth": config.get("num_hidden_layers", 12),
        "heads": config.get("num_attention_heads", 12),
        "hidden": config.get("intermediate_size", 3072),
        "eps": config.get("layer_norm_eps", eps),
        "activation": config.get("hidden_act", activation),
        "qkv_bias": config.get("qkv_bias", True),
    }


def _patches(config: Config, patch: int) -> dict[str, Any]:
    return {"patch": config.get("patch_size", patch), "side": config.get("image_size", 224)}


def _vit(config: Config) -> ViTShape:
    return ViTShape(**_transformer(config, 1e-12), **_patches(config, 16))


def _dinov2(config: Config) -> ViTShape:
    said = _transformer(config, 1e-6)
    said["hidden"] = int(said["width"] * config.get("mlp_ratio", 4))
    if config.get("use_swiglu_ffn"):
        said |= {"activation": "swiglu", "hidden": (said["hidden"] * 2 // 3 + 7) // 8 * 8}
    return ViTShape(**said, **_patches(config, 14), layer_scale=True)


def _clip(config: Config) -> ViTShape:
    tower = config.get("vision_config", config)
    projects = config.get("architectures") != ["CLIPVisionModel"]
    said = _transformer(tower, 1e-5, "quick_gelu") | _patches(tower, 32)
    return ViTShape(
        **said, early_norm=True, projection=config.get("projection_dim", 512) * projects
    )


def _bert(config: Config, **more: Any) -> TextShape:
    if (kind := config.get("position_embedding_type") or "absolute") != "absolute":
        raise ValueError(f"its positions are {kind}")
    said = _transformer(config, 1e-12) | {"segments": config.get("type_vocab_size", 2)} | more
    positions = config.get("max_position_embeddings", 512)
    return TextShape(**said, vocabulary=config["vocab_size"], positions=positions)


def _roberta(config: Config) -> TextShape:
    return _bert(config, first_position=config.get("pad_token_id", 1) + 1)


def _mpnet(config: Config) -> TextShape:
    distances = config.get("relative_attention_num_buckets", 32)
    return _bert(config, first_position=2, segments=0, distances=distances)


def _distilbert(config: Config) -> TextShape:
    names = {"width": "dim", "depth": "n_layers", "heads": "n_heads", "hidden": "hidden_dim"}
    said = {ours: config[theirs] for ours, theirs in names.items()}
    return _bert(config, **said, activation=config.get("activation", "gelu"), segments=0)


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


def _attention(pattern: str, output: str) -> dict[str, str]:
    """`pattern` names a projection, with {} for its letter."""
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
        **_attention(r"self_attn\.{}_proj\.", "out"),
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
    "mpnet": Family(_mpnet, _BERT | _attention(r"attention\.attn\.{}\.", "o")),
    "distilbert": Family(
        _distilbert,
        {
            **_BERT,
            r"^transformer": "encoder",
            "sa_layer_norm": "norm1",
            "output_layer_norm": "norm2",
            r"ffn\.lin": "mlp.fc",
            **_attention(r"attention\.{}_lin\.", "out"),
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


def read_backbone(name: str) -> Backbone:
    """`name` is from `hub_name`. The weights are not read yet."""
    source = name.removeprefix(hub.PREFIX)
    return (_described if Path(source).is_absolute() else _on_hub)(source)  # a folder may change


@functools.cache
def _on_hub(source: str) -> Backbone:
    return _described(source)


def _described(source: str) -> Backbone:
    config = hub.read_json(source, hub.CONFIG)
    kind = str(config.get("architecture") or config.get("model_type"))
    family = next((name for name, names in TIMM.items() if names.fullmatch(kind)), kind)
    if family not in FAMILIES:
        raise UserError(
            f"{source} has the architecture {kind!r}, and datjax knows: {', '.join(FAMILIES)}. "
            f"{WAY_ROUND}"
        )
    try:
        shape = FAMILIES[family].shape(config)
        if isinstance(shape, TextShape):
            return Backbone(source=source, family=family, shape=_for_sentences(source, shape))
        return Backbone(source=source, family=family, shape=shape, **_pixels(source, config))
    except UserError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        first = error.errors()[0] if isinstance(error, pydantic.ValidationError) else None
        cause = f"its {first['loc'][0]} is {first['input']!r}" if first else error
        raise UserError(f"Cannot build the {kind} of {source}: {cause}. {WAY_ROUND}") from None


def _pixels(source: str, config: Config) -> dict[str, Any]:
    if timm := config.get("pretrained_cfg"):
        return {"mean": timm["mean"], "std": timm["std"], "image_size": timm["input_size"][-1]}
    said = hub.read_json(source, "preprocessor_config.json")
    size = said.get("crop_size") if said.get("do_center_crop") else said.get("size")
    side = min(filter(None, size.values())) if isinstance(size, Mapping) else size or 224
    if not said.get("do_normalize", True):
        return {"mean": (0, 0, 0), "std": (1, 1, 1), "image_size": side}
    return {"mean": said["image_mean"], "std": said["image_std"], "image_size": side}


def _for_sentences(source: str, shape: TextShape) -> TextShape:
    """With what sentence-transformers adds to a model's files, if they are there."""
    said: dict[str, Any] = {}
    try:
        pooling = hub.read_json(source, "1_Pooling/config.json")
        modes = [key.split("_")[2] for key in pooling if "pooling_mode_" in key and pooling[key]]
        said["pooling"] = pooling.get("pooling_mode") or " and ".join(modes)
        lengths = hub.read_json(source, "sentence_bert_config.json")
        said["most_tokens"] = lengths.get("max_seq_length")
    except hub.Absent as error:
        if not (error.is_sure or said):
            log.warning(
                "The hub cannot be asked how %s pools its tokens: taking their mean.", source
            )
    return TextShape(**shape.model_dump() | said)
