"""Writes families.json: features from transformers and timm, in float64. Run it where they are.

A small model's weights come from `weights`, so that the tests can write the same file.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

TEXTS = ["Good.", "The battery died after two days, and Café Müller's naïve staff didn't care!"]
LENGTHS = 40, 5  # of a small model's two rows of tokens
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = SMALL | {"intermediate_size": 24, "vocab_size": 50, "max_position_embeddings": 44}
VIT = SMALL | {"intermediate_size": 24, "image_size": 16, "patch_size": 4}
DISTIL = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "vocab_size": 50}
RANDOM = {
    "CLIPModel": {"vision_config": VIT, "text_config": BERT, "projection_dim": 8},
    "CLIPVisionModel": VIT,
    "ViTForImageClassification": VIT | {"qkv_bias": False},
    "Dinov2Model": VIT | {"use_swiglu_ffn": True, "image_size": 28},
    "ConvNextModel": {"depths": [1, 1, 2, 1], "hidden_sizes": [4, 8, 8, 12]},
    "BertForMaskedLM": BERT,
    "RobertaForMaskedLM": BERT | {"type_vocab_size": 1},
    "XLMRobertaModel": BERT,
    "MPNetModel": BERT,
    "DistilBertForMaskedLM": DISTIL,
    "vit_tiny_patch16_224": None,  # timm's
}
PRETRAINED = [
    "google/vit-base-patch16-224",
    "facebook/dinov2-base",
    "timm/convnext_tiny.fb_in1k",
]


def weights(shapes):
    def draw(key, shape):
        values = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        is_gain = len(shape) == 1 and not key.endswith("bias")
        return 1 + values / 4 if is_gain else values / np.sqrt(np.prod(shape[1:] or [16]))

    return {key: np.array(draw(key, shape), np.float32) for key, shape in shapes.items()}


def image(side):
    """uint8 `[1, side, side, 3]`."""
    h, w, c = np.ogrid[:side, :side, :3]
    return np.uint8(127.5 + 127 * np.sin(0.11 * h * (c + 1)) * np.cos(0.07 * w))[None]


def token_ids():
    return [list(range(5, 5 + length)) for length in LENGTHS]


def of_image(model, pixels):
    import torch

    x = torch.tensor(pixels).double().permute(0, 3, 1, 2)
    if not hasattr(model, "config"):
        return model.forward_head(model.forward_features(x), pre_logits=True)
    if model.config.model_type == "convnext":
        return model(x).pooler_output
    if model.config.model_type == "clip":
        tower = model.vision_model(x, interpolate_pos_encoding=True)
        return model.visual_projection(tower.pooler_output)
    found = model(x, interpolate_pos_encoding=True)
    return found.pooler_output if "clip" in model.config.model_type else found[0][:, 0]


def of_tokens(model, rows):
    import torch

    return torch.cat([model(torch.tensor([ids]))[0].mean(axis=1) for ids in rows])


def small(name, options, folder):
    import timm
    import transformers

    file = folder / "model.safetensors"
    if options is None:
        model = timm.create_model(name)
        timm.models.save_for_hf(model, folder, safe_serialization=True)
    else:
        kind = getattr(transformers, name)
        kind(kind.config_class(**options)).save_pretrained(folder)
    shapes = {key: tensor.shape for key, tensor in load_file(file).items()}
    save_file(weights(shapes), file, {"format": "pt"})
    if options is None:
        model, side = timm.create_model(name, checkpoint_path=file), 224
    else:
        model, side = kind.from_pretrained(folder), 36  # not that of the stored positions
        model = model.base_model if "For" in name else model
    config, model = json.loads((folder / "config.json").read_text()), model.double().eval()
    is_text = "vocab_size" in config
    found = of_tokens(model, token_ids()) if is_text else of_image(model, image(side) / 255)
    return {"config": config, "shapes": shapes, "side": side, "features": found.tolist()}


def pretrained(repository):
    import timm
    import transformers

    if repository.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{repository}", pretrained=True).double().eval()
        mean, std = (np.array(model.pretrained_cfg[key]) for key in ("mean", "std"))
        return of_image(model, (image(224) / 255 - mean) / std)
    model = transformers.AutoModel.from_pretrained(repository).double().eval()
    said, _ = transformers.ImageProcessingMixin.get_image_processor_dict(repository)
    return of_image(model, (image(224) / 255 - said["image_mean"]) / said["image_std"])


if __name__ == "__main__":
    import timm
    import torch
    import transformers

    torch.set_grad_enabled(False)
    found = {"source": f"transformers {transformers.__version__}, timm {timm.__version__}"}
    for name, options in RANDOM.items():
        with tempfile.TemporaryDirectory() as folder:
            found[name] = small(name, options, Path(folder))
    found |= {name: pretrained(name).numpy().round(7).tolist() for name in PRETRAINED}
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
    Path(__file__).with_suffix(".json").write_text(f"{{\n{lines}\n}}\n")
