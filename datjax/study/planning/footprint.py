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
    """Bytes in the study's folder, and in the cache."""
    spec = plan.spec

    @functools.cache
    def sizes(dataset: str, label: str) -> tuple[int, int, int]:
        """Of one run's records, its model, and its decoded images."""
        values = spec.methods[dataset][label].values(0, 0)
        side, model = values.get("image_size", 0), values["model"]
        records = (
            values["steps"] // values["eval_every"] + 1 if values["eval_every"] else EVALUATIONS
        )
        images = 3 * side**2 * sum(plan.sources[dataset].counts or ())
        if model in plan.plugins:
            return records * RECORD_BYTES, 0, images
        network = find_network(model, {})
        side = network.image_size or side
        shape = (side, side, 3) if side else SMALL_INPUT[-2 if network.reads == "signals" else 0 :]
        featurizer = network.build(values)
        if network.reads == "text":
            shape = (featurizer.shape.width + 1,)
        shapes = variable_shapes(featurizer, shape)
        return (
            records * RECORD_BYTES,
            sum(4 * leaf.size for leaf in jax.tree.leaves(shapes)),
            images,
        )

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
