"""What an encoder's files say of its texts and features, as sentence-transformers reads them."""

import re
from collections.abc import Mapping
from typing import Any

from datjax.models import hub
from datjax.models.shapes import SentenceLayer

Config = Mapping[str, Any]
MODULES, TOKENIZER_CONFIG = "modules.json", "tokenizer_config.json"
OF_TRANSFORMER, OF_MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
USUAL_POOLING = "1_Pooling"
# The keys of earlier versions, in the order in which their results are joined
POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The keys of tokenizer_config.json that transformers puts before those of a BertNormalizer
NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
TAKEN_AS_WRITTEN = "PreTrainedTokenizerFast", "TokenizersBackend"  # classes that override nothing
E5 = re.compile(r"(?<![a-z0-9])e5-(small|base|large)(?!.*instruct)", re.IGNORECASE)
E5_PREFIX = "query: "  # which its authors ask for when the embeddings serve as features


def read_sentence_fields(source: str) -> dict[str, Any]:
    """Return the fields of a `TextShape` that follow the transformer, and its limit of tokens.

    What cannot be followed raises a `ValueError`.
    """
    pooling, layers = _modules(source)
    of_tokenizer = hub.optional_json(source, TOKENIZER_CONFIG)
    if of_tokenizer.get("truncation_side") == "left":
        raise ValueError("its tokenizer cuts off the start of a long text")
    if width := hub.optional_json(source, OF_MODEL).get("truncate_dim"):
        layers.append(SentenceLayer(kind="Truncate", width=width))
    limit = hub.optional_json(source, OF_TRANSFORMER).get("max_seq_length")
    modes = tuple(mode for key, mode in POOLING_KEYS.items() if pooling.get(key))
    return {
        "pooling": pooling.get("pooling_mode") or modes or "mean",
        "pools_prefix": pooling.get("include_prompt", True),
        "layers": layers,
        # A tokenizer without a limit writes 1e30.
        "most_tokens": min(int(limit or of_tokenizer.get("model_max_length") or 0), 2**31) or None,
    }


def _modules(source: str) -> tuple[Config, list[SentenceLayer]]:
    """Return the settings of the pooling, and the layers after it."""
    if not (modules := hub.optional_json(source, MODULES, list)):
        return hub.optional_json(source, f"{USUAL_POOLING}/{hub.CONFIG}"), []
    kinds = [re.sub(r"^sentence_transformers\..*\.", "", module["type"]) for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0]["path"]:
        raise ValueError(f"its modules are {', '.join(kinds)}")
    later = zip(kinds[2:], modules[2:], strict=True)
    layers = [_layer(source, kind, module["path"]) for kind, module in later if kind != "Dropout"]
    return hub.read_json(source, f"{modules[1]['path']}/{hub.CONFIG}"), layers


def _layer(source: str, kind: str, folder: str) -> SentenceLayer:
    """Read a module that comes after the pooling."""
    if kind == "Normalize":
        return SentenceLayer(kind="Normalize")
    if kind not in ("Dense", "LayerNorm"):
        raise ValueError(f"it has the module {kind}")
    config = hub.read_json(source, f"{folder}/{hub.CONFIG}")
    if kind == "LayerNorm":
        return SentenceLayer(kind="LayerNorm", folder=folder)
    ends = {config.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output")}
    if config.get("use_residual") or ends != {"sentence_embedding"}:
        raise ValueError(f"its module {folder} is no plain dense layer")
    activation: Any = re.sub(r"^torch\..*\.", "", config.get("activation_function", "Tanh"))
    width, bias = config["out_features"], config.get("bias", True)
    return SentenceLayer(kind="Dense", folder=folder, width=width, bias=bias, activation=activation)


def read_prefix(source: str) -> str | None:
    """Return what the encoder wants before each text: its default prompt, or that of E5."""
    of_model = hub.optional_json(source, OF_MODEL)
    if prompt := (of_model.get("prompts") or {}).get(of_model.get("default_prompt_name")):
        return str(prompt)
    # E5 says so only in its README.
    names = source, str(hub.read_json(source, hub.CONFIG).get("_name_or_path"))
    return E5_PREFIX if any(map(E5.search, names)) else None


def configured_tokenizer(source: str, tokenizer: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a tokenizer.json, with what the encoder's other files change in it."""
    config = hub.optional_json(source, TOKENIZER_CONFIG)
    config = {} if config.get("tokenizer_class") in TAKEN_AS_WRITTEN else config
    normalizer, splitter = tokenizer.get("normalizer"), tokenizer.get("pre_tokenizer")
    if normalizer and normalizer.get("type") == "BertNormalizer":
        changes = {ours: config[key] for key, ours in NORMALIZER_KEYS.items() if key in config}
        normalizer = normalizer | changes
    if splitter and splitter.get("type") == "ByteLevel" and "add_prefix_space" in config:
        splitter = splitter | {"add_prefix_space": bool(config["add_prefix_space"])}
    if hub.optional_json(source, OF_TRANSFORMER).get("do_lower_case"):
        steps = [{"type": "Lowercase"}, *filter(None, [normalizer])]
        normalizer = {"type": "Sequence", "normalizers": steps}
    return tokenizer | {"normalizer": normalizer, "pre_tokenizer": splitter}
