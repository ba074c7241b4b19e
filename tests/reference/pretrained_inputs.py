"""Writes pretrained_inputs.json, from AutoImageProcessor and sentence-transformers.

Run it where those are, as `python -m tests.reference.pretrained_inputs`. Each case starts from an
image file or a text. The tests write the same models and images with the functions here.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from tests.reference import families

SMALL = json.loads(Path(families.__file__).with_suffix(".json").read_text())
SHAPES = (150, 50), (41, 67), (16, 16)  # of the photographs, as width and height
SQUARE = {"height": 16, "width": 16}
# By a network of `families.RANDOM`, and its preprocessor_config.json
PROCESSORS = {
    "dinov2": (
        "Dinov2Model",
        {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 19}}
        | {"crop_size": SQUARE, "resample": 1},
    ),
    "old clip": (
        "CLIPModel",
        {"feature_extractor_type": "CLIPFeatureExtractor", "size": 16, "crop_size": 16},
    ),
    "vit": ("ViTForImageClassification", {"size": 16}),
    "deit": (
        "ViTForImageClassification",
        {"image_processor_type": "DeiTImageProcessor", "size": 20, "crop_size": 16},
    ),
    "convnext": ("ConvNextModel", {"size": {"shortest_edge": 32}, "crop_pct": 0.9}),
    "other scale": ("ViTForImageClassification", {"size": SQUARE, "rescale_factor": 1 / 127.5}),
    "no scale": (
        "ViTForImageClassification",
        {"size": SQUARE, "do_rescale": False, "do_normalize": False},
    ),
}

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "Good", "bad", "film", "very"]
WORDS += ["the", "cafe", "café", "query", ":", "##s"]
TOKENIZER = {
    "version": "1.0",
    "truncation": None,
    "padding": None,
    "added_tokens": [],
    "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    | {"strip_accents": None, "lowercase": False},
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
    "decoder": None,
    "model": {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    | {"max_input_chars_per_word": 100, "vocab": {word: n for n, word in enumerate(WORDS)}},
}
TEXTS = ["Good films", "the café", "very bad " * 30 + "film"]
CASED = {"tokenizer_class": "BertTokenizer", "do_lower_case": False}
LAYERS = {
    "2_Dense": {"linear.weight": (12, 16), "linear.bias": (12,)},
    "3_LayerNorm": {"norm.weight": (12,), "norm.bias": (12,)},
    "4_Dense": {"linear.weight": (6, 12)},
}


def modules(*folders):
    """Return a modules.json with these folders after the transformer and the pooling."""
    kinds = {"": "Transformer"} | {path: path[2:] for path in ("1_Pooling", *folders)}
    return [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(kinds.items())
    ]


def pooling(*modes):
    keys = {f"pooling_mode_{mode}": True for mode in modes}
    return {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": False} | keys


MEAN = {"modules.json": modules(), "1_Pooling/config.json": pooling("mean_tokens")}
# The files of a small BERT, beyond its config.json, its weights and its tokenizer.json
ENCODERS = {
    "plain": {},
    "tokenizer's settings": {
        "tokenizer_config.json": CASED | {"do_lower_case": True, "model_max_length": 9}
    },
    "transformer's settings": MEAN
    | {"sentence_bert_config.json": {"do_lower_case": True, "max_seq_length": 12}}
    | {"tokenizer_config.json": CASED | {"model_max_length": 9}},
    "every pooling": MEAN
    | {
        "1_Pooling/config.json": pooling(
            *("lasttoken", "mean_tokens", "cls_token", "max_tokens"),
            *("weightedmean_tokens", "mean_sqrt_len_tokens"),
        )
    },
    "layers and a prompt": MEAN
    | {
        "modules.json": modules(*LAYERS, "5_Normalize"),
        "2_Dense/config.json": {"in_features": 16, "out_features": 12},
        "3_LayerNorm/config.json": {"dimension": 12},
        "4_Dense/config.json": {"in_features": 12, "out_features": 6, "bias": False}
        | {"activation_function": "torch.nn.modules.linear.Identity"},
        "config_sentence_transformers.json": {"prompts": {"short": "query: ", "other": "the "}}
        | {"default_prompt_name": "short", "truncate_dim": 5},
    },
}
PRETRAINED_ENCODERS = {
    "sentence-transformers/all-MiniLM-L6-v2": None,
    "intfloat/e5-small-v2": "query: ",  # which its README asks for
}
SENTENCES = [*families.TEXTS, "It rained. " * 100]
KEPT = 48  # of a pretrained model's features


def write_photos(folder, shapes=SHAPES):
    paths = [folder / f"{width}x{height}.png" for width, height in shapes]
    for path, (width, height) in zip(paths, shapes, strict=True):
        Image.fromarray(families.image(max(width, height))[0, :height, :width]).save(path)
    return paths


def write_network(folder, name, files):
    """Write a network of `families.RANDOM`, with these further files of JSON."""
    for file, content in ({"config.json": SMALL[name]["config"]} | files).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    for part, shapes in {".": SMALL[name]["shapes"], **LAYERS}.items():
        if (folder / part).exists():
            save_file(families.weights(shapes), folder / part / "model.safetensors")
    return folder


def write_encoder(folder, files):
    tokenizer = {"tokenizer.json": TOKENIZER, "tokenizer_config.json": CASED}
    return write_network(folder, "BertForMaskedLM", tokenizer | files)


def sample(pixels):
    """Return every 37th number of `[image, height, width, channel]`, which reaches all of those."""
    return np.ravel(pixels)[::37]


def processed(source, photos):
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(source, backend="pil")
    images = [processor(Image.open(photo), return_tensors="np") for photo in photos]
    return np.concatenate([image.pixel_values for image in images]).transpose(0, 2, 3, 1)


def json_files(folder):
    files = (file for file in sorted(folder.rglob("*.json")) if file != folder / "config.json")
    return {file.relative_to(folder).as_posix(): json.loads(file.read_text()) for file in files}


def of_images(root):
    import transformers

    photos, saved = write_photos(root), root / "saved"
    cases = {
        name: (network, {"preprocessor_config.json": processor})
        for name, (network, processor) in PROCESSORS.items()
    }
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=SQUARE)
    transformers.CLIPProcessor(processor, transformers.CLIPTokenizer()).save_pretrained(saved)
    files = {"processor_config.json": json_files(saved)["processor_config.json"]}
    cases["clip as it is saved today"] = "CLIPModel", files
    for name, (network, files) in cases.items():
        pixels = processed(write_network(root / name, network, files), photos)
        yield name, {"network": network, "files": files, "pixels": rounded(sample(pixels))}


def of_texts(root):
    from sentence_transformers import SentenceTransformer

    cases = dict(ENCODERS)
    model = SentenceTransformer(str(write_encoder(root / "old", cases["layers and a prompt"])))
    model.max_seq_length = 10
    model.save(str(root / "new"), create_model_card=False)
    cases["as it is saved today"] = json_files(root / "new")
    for name, files in cases.items():
        model = SentenceTransformer(str(write_encoder(root / name, files)))
        yield name, {"files": files, "features": rounded(model.encode(TEXTS))}


def of_pretrained(root):
    import transformers
    from sentence_transformers import SentenceTransformer

    for name, prompt in PRETRAINED_ENCODERS.items():
        yield name, rounded(SentenceTransformer(name).encode(SENTENCES, prompt=prompt)[:, :KEPT])
    name, photos = "facebook/dinov2-small", write_photos(root, [(900, 300), (224, 224)])
    model = transformers.AutoModel.from_pretrained(name).double().eval()
    yield name, rounded(families.of_image(model, processed(name, photos)).numpy()[:, :KEPT])


def rounded(values):
    return np.asarray(values, float).round(5).tolist()


if __name__ == "__main__":
    import sentence_transformers
    import torch
    import transformers

    torch.set_grad_enabled(False)
    libraries = transformers, sentence_transformers
    results = {"source": ", ".join(f"{one.__name__} {one.__version__}" for one in libraries)}
    for key, cases in {"images": of_images, "texts": of_texts, "pretrained": of_pretrained}.items():
        with tempfile.TemporaryDirectory() as folder:
            results[key] = dict(cases(Path(folder)))
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    Path(__file__).with_suffix(".json").write_text(f"{{\n{lines}\n}}\n")
