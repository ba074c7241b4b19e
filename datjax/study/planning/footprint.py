"""An estimate of a study's disk space, made without reading its data."""

import functools

import jax

from datjax.study.options import Keep
from datjax.study.planning.plan import Plan
from datjax.study.results.selection import search_of
from datjax.training.networks import find_network, variable_shapes
from datjax.training.settings import EVALUATIONS

RECORD_BYTES = 1600
CHECKPOINT_MODELS = 4  # the weights, Adam's two moments, and the best weights so far
CHECKPOINT_BYTES = 80_000  # for the twenty small files and folders that Orbax adds
SMALL_INPUT = (28, 28, 2)  # stands in for digits, tables and signals, whose models are small anyway


def footprint(plan: Plan, keep: Keep) -> tuple[int, int]:
    """Return the bytes that the study will take in its folder, and in the cache."""
    spec = plan.spec

    @functools.cache
    def sizes(dataset: str, label: str) -> tuple[int, int, int]:
        """Return the bytes of one run's records, of its model and of its decoded images."""
        values = spec.methods[dataset][label].values(0, 0)
        side, model = values.get("image_size", 0), values["model"]
        if plan.sources[dataset].of_arrays and not values.get("resize_arrays"):
            side = 0
        interval = values["eval_every"]
        records = values["steps"] // interval + 1 if interval else EVALUATIONS
        images = 3 * side**2 * sum(plan.sources[dataset].counts or ())
        if model in plan.plugins:
            return records * RECORD_BYTES, 0, images
        network = find_network(model, {}, spec.datasets[dataset].former_rules)
        side = network.image_size or side
        small = SMALL_INPUT[1:] if network.reads == "signals" else SMALL_INPUT
        shape: tuple[int, ...] = (side, side, 3) if side else small
        featurizer = network.build(values)
        if network.reads == "text":
            shape = (featurizer.shape.width + 1,)
        shapes = variable_shapes(featurizer, shape)
        weights = sum(4 * leaf.size for leaf in jax.tree.leaves(shapes))
        return records * RECORD_BYTES, weights, images

    with_model = {
        "all": spec.runs,
        "best": {search_of(run) for run in spec.runs if not run.is_pair},
        "none": (),
    }[keep]
    models = sum(sizes(run.dataset, run.method)[1] for run in with_model)
    records = sum(sizes(run.dataset, run.method)[0] for run in spec.runs)
    images = {(run.dataset, sizes(run.dataset, run.method)[2]) for run in spec.runs}
    stored = records + models
    if keep == "all":
        stored += CHECKPOINT_MODELS * models + CHECKPOINT_BYTES * len(spec.runs)
    return stored, sum(size for _, size in images)
