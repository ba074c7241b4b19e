"""Tiny data, studies and models for the tests of what is done with a trained model."""

import csv
import io

import jax
import numpy as np
import pandas as pd
import safetensors.numpy
from PIL import Image

from datjax.cli import main
from datjax.data.domains import IMAGENET
from datjax.data.kinds.arrays import ArrayPreprocessing
from datjax.data.kinds.images import ImagePreprocessing
from datjax.inference.saved import SavedModel, read_model, write_model
from datjax.models.weights import LEAF_NAMES
from datjax.support.plugins import Plugin
from datjax.training.flatten import to_arrays
from datjax.training.model_spec import ModelSpec, find_algorithm

SMALL = ("--model", "mlp", "--steps", 20, "--set", "width=8", "eval_every=10", "lr=0.02")
COLUMNS = ("--label", "y", "--domain", "site")
SQUARED_MEANS = Plugin(
    "net.py",
    "Net",
    """
import flax.linen as nn
from datjax.models.layers import GlobalPool

class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return GlobalPool()(x) ** 2
""",
)


def train(*arguments):
    """`datjax run`, for fixtures that outlive a test."""
    try:
        main(["run", *map(str, arguments)])
    except SystemExit as stopped:
        assert stopped.code == 0


def patients(rows=150, classes=("=1+1", "<b>, well")):
    """Noisy enough that models differ in their accuracy."""
    random = np.random.default_rng(0)
    age, pain = random.normal(50, 10, rows), random.choice(["mild", "severe"], rows)
    risk = (age - 50) / 10 + (pain == "severe") - 0.5 + random.normal(size=rows)
    return pd.DataFrame(
        {
            "weight": np.where(random.random(rows) < 0.1, np.nan, random.normal(70, 9, rows)),
            "pain": pain,
            "age": age,
            "site": np.resize(["a", "b", "c"], rows),
            "y": np.where(risk > 0, *classes),
        }
    ).round(2)


def write_photos(folder, each=12):
    """domain/class/file. Class `red` is a little redder."""
    random = np.random.default_rng(0)
    for domain in "abc":
        for label, red in {"grey": 0, "red": 25}.items():
            (folder / domain / label).mkdir(parents=True)
            for number in range(each):
                colour = random.normal((110 + red, 110, 110), 12)
                pixels = random.normal(colour, 20, (20, 24, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / domain / label / f"{number:02}.png")
    return folder


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def untrained(model, algorithm="erm", size=16, feature_scaling=None, **settings):
    """Random weights, drawn without compiling anything."""
    model_spec = ModelSpec(
        algorithm=algorithm,
        model=model,
        settings=settings | ({"frozen": True} if feature_scaling else {}),
        algorithm_settings=settings,
        feature_scaling=feature_scaling,
        preprocessing=ImagePreprocessing(raw_shape=(size, size, 3), pixels=IMAGENET),
        classes=("cat", "$dog$", "owl"),
        training_domains=("a", "b"),
        domain_size=1,
    )
    init, random = find_algorithm(algorithm).init, np.random.default_rng(0)
    state = jax.eval_shape(lambda: init(model_spec.task(), model_spec.hparams(), jax.random.key(0)))

    def draw(path, leaf):
        if path[-1].key in ("scale", "var"):
            return np.ones(leaf.shape, np.float32)
        spread = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.1
        return random.standard_normal(leaf.shape, np.float32) * np.float32(spread)

    weights = jax.tree.map_with_path(draw, {"params": state.params, "stats": state.stats})
    origin = {
        "method": getattr(algorithm, "name", algorithm),
        "test_domains": [],
        "draw": 0,
        "trial": 0,
        "step": 0,
    }
    return SavedModel(model_spec, to_arrays(weights), origin)


def save_model(path, saved):
    """Write a model that `untrained` made, or that `read_saved` read."""
    write_model(path, saved)


def saved_of(model):
    """Return what a `Model` would write to its file, as `read_saved` does."""
    return model._saved


def read_saved(path):
    """Return a model's file as its `spec`, `arrays` and `origin`."""
    return read_model(path)


def untrained_frozen(backbone, features, size=16):
    """An MLP of width 8 on `backbone`."""
    scaling = ArrayPreprocessing(raw_shape=(features,), mean=(0.1,), std=(0.7,))
    head = untrained(backbone, size=size, feature_scaling=scaling, width=8)
    names = {"params/featurizer": "backbone/params", "stats/featurizer": "backbone/batch_stats"}
    arrays = {
        name.replace(old, new): array
        for name, array in untrained(backbone, size=size).arrays.items()
        for old, new in names.items()
        if name.startswith(old)
    }
    return SavedModel(head.spec, head.arrays | arrays, head.origin)


def write_resnet_weights(path):
    """A random ResNet-18, as PyTorch would store it."""
    tensors = {}
    for name, array in untrained("resnet18").arrays.items():
        _, part, *modules, leaf = name.split("/")
        if part == "featurizer":
            stored = array.transpose(3, 2, 0, 1) if leaf == "kernel" else array
            tensors[".".join([*modules, LEAF_NAMES.get(leaf, leaf)])] = stored.copy()
    safetensors.numpy.save_file(tensors, path)
    return path
