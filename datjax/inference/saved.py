"""A trained model as one safetensors file, with its spec in the file's header."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import jax
import numpy as np
import safetensors
import safetensors.numpy
from jax import Array

from datjax import __version__
from datjax.adaptation import Adaptation
from datjax.algorithms.record import Algorithm, predict_logits
from datjax.data.decisions import Threshold
from datjax.errors import UserError, first_line
from datjax.inference.cut_network import CutNetwork, compiled_logits
from datjax.inference.measures import Summary
from datjax.support.files import BLANK, is_altered, write_checked
from datjax.support.messages import abbreviate_list, counted
from datjax.support.migration import FORMAT, migrate_model
from datjax.support.plugins import Code, Object, Plugin
from datjax.support.plugins.trust import is_among, require_trust
from datjax.training.flatten import Arrays, from_arrays
from datjax.training.model_spec import ModelSpec, find_algorithm
from datjax.training.networks import variable_shapes
from datjax.training.step import Weights

log = logging.getLogger(__name__)
ADAPTATION = "adaptation"


@dataclass(frozen=True, eq=False)
class SavedModel:
    """All that a model's file holds, with the pure functions that it defines."""

    spec: ModelSpec
    # params/…, stats/… and summary/…; any deltas, adaptation/…, and a frozen model's backbone/…
    arrays: Arrays
    origin: dict[str, Any]  # data set, method, test domains, draw, trial, step and rule
    labels: Sequence[bool | int | float | str] | None = None  # the classes as `fit` was given them
    history: dict[str, list[float | None]] | None = None  # the run's evaluations, by column
    roles: dict[str, Any] | None = None  # how its table was read: label, domain, negative, …

    def __getstate__(self) -> bytes:
        """Without what is cached, which belongs to one process; with a user's objects by value."""
        return cloudpickle.dumps({f.name: getattr(self, f.name) for f in dataclasses.fields(self)})

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    @cached_property
    def algorithm(self) -> Algorithm:
        return self.spec.trained_algorithm()

    @property
    def output_names(self) -> Sequence[bool | int | float | str]:
        """The classes as the user gave them, or a regression's targets."""
        return self.labels or self.spec.target.names

    def with_spec(self, **changes: Any) -> "SavedModel":
        return dataclasses.replace(self, spec=self.spec.model_copy(update=changes))

    def with_threshold(self, threshold: Threshold | None) -> "SavedModel":
        decisions = self.spec.decisions.model_copy(update={"threshold": threshold})
        return self.with_spec(decisions=decisions)

    @cached_property
    def trained(self) -> CutNetwork:
        task = dataclasses.replace(self.spec.task(), whole_gradient=True)
        return CutNetwork(self.algorithm.predict, task, on_features=self.spec.adapts_features)

    @cached_property
    def weights(self) -> Weights:
        """The weights of the part that was trained."""
        state = jax.eval_shape(
            lambda: self.algorithm.init(self.spec.task(), self.spec.hparams(), jax.random.key(0))
        )
        return Weights(**self._on_device(Weights(state.params, state.stats)._asdict()))

    @cached_property
    def adaptation(self) -> Adaptation | None:
        if "adapted" not in self.origin:
            return None
        stored = {field: self.arrays.get(f"{ADAPTATION}/{field}") for field in Adaptation._fields}
        parts: Any = {field: array for field, array in stored.items() if array is not None}
        return Adaptation(**parts)

    @cached_property
    def variables(self) -> dict[str, Any]:
        """The first argument of the pure functions below."""
        spec, frozen = self.spec, {}
        if spec.feature_scaling:
            backbone = spec.network.build(spec.settings)
            frozen["backbone"] = variable_shapes(backbone, spec.preprocessing.input_shape)
        return self.weights._asdict() | self._on_device(frozen)

    def _on_device(self, like: dict[str, Any]) -> dict[str, Any]:
        with jax.ensure_compile_time_eval():  # the first use may be under a caller's `jit`
            return jax.device_put(from_arrays(self.arrays, like))

    @cached_property
    def summary(self) -> Summary | None:
        """The summary of the training domains, unless the file is too old to have one."""
        if not any(name.startswith("summary/") for name in self.arrays):
            return None
        return Summary(*(self.arrays[f"summary/{name}"] for name in Summary._fields))

    def trained_inputs(self, variables: dict[str, Any], x: Array) -> Array:
        """Return what the trained part sees of the preprocessed `x`."""
        spec = self.spec
        if spec.feature_scaling is None:
            return x
        backbone = spec.network.build(spec.settings)
        with jax.default_matmul_precision("highest"):
            features: Any = backbone.apply(variables["backbone"], x, train=False)
        return spec.feature_scaling.standardise(features)

    def trained_logits(self, variables: dict[str, Any], inputs: Array) -> Array:
        """Return the logits of `trained_inputs`, with any adaptation and temperature."""
        # Only an adaptation needs the features, which some algorithms do not show.
        trained = self.trained
        trained = trained if self.adaptation else dataclasses.replace(trained, on_features=False)
        hp, weights = self.spec.hparams(), Weights(variables["params"], variables["stats"])
        rows = trained.up_to_cut(hp, weights, inputs)
        return trained.final_logits(hp, weights, self.spec.temperature, self.adaptation, rows)

    def apply(self, variables: dict[str, Any], x: Array) -> Array:
        """Return the logits of preprocessed inputs, in their precision."""
        return self.trained_logits(variables, self.trained_inputs(variables, x))

    def logits(self, variables: dict[str, Any], raw: Any) -> Array:
        """Return the logits of raw rows, in float32."""
        return self.apply(variables, self.spec.preprocessing.apply(raw))

    def features(self, variables: dict[str, Any], raw: Any) -> Array:
        """Return what the classifier reads of raw rows, as `[example, feature]`."""
        trained, hp = self.trained, self.spec.hparams()
        weights = Weights(variables["params"], variables["stats"])
        inputs = self.trained_inputs(variables, self.spec.preprocessing.apply(raw))
        rows = trained.up_to_cut(hp, weights, inputs)
        rows = self.adaptation.move(rows) if self.adaptation else rows
        features = rows if trained.on_features else trained.features(hp, weights, rows)
        return features.reshape(raw.shape[0], -1)

    @cached_property
    def compiled(self) -> Callable[[dict[str, Any], Any], Array]:
        """`logits`, compiled. The models of a table's folds share one program."""
        spec = self.spec
        if self.adaptation or spec.feature_scaling or spec.adapts_features:
            return jax.jit(self.logits)
        network, hp, prepare = self.trained, spec.hparams(), spec.preprocessing.apply
        return lambda variables, raw: compiled_logits(
            network, hp, Weights(**variables), spec.temperature, None, prepare(raw, np)
        )

    def __str__(self) -> str:
        origin, held_out = self.origin, " and ".join(self.origin["test_domains"])
        domains = abbreviate_list(self.spec.training_domains) + (
            f" without {held_out}" if held_out else ""
        )
        details = f"draw {origin['draw']}, trial {origin['trial']}, step {origin['step']}"
        if draws := origin.get("draws"):
            details = f"{counted(len(draws), 'draw')}, trial {origin['trial']}"
        trained = f"{origin['method']}, trained on {domains} ({details})"
        return f"{trained}, {self.adapted_to}" if self.adapted_to else trained

    @property
    def labelled_rows(self) -> int:
        """The number of labels that the model was adapted with."""
        return int(self.origin.get("adapted", {}).get("labelled", 0))

    @property
    def adapted_to(self) -> str:
        """A phrase such as `adapted to 30 labelled rows of riga.csv`, if the model is adapted."""
        if not (adapted := self.origin.get("adapted")):
            return ""
        source = f" of {adapted['source']}" if adapted["source"] else ""
        if self.labelled_rows:
            return f"adapted to {counted(self.labelled_rows, 'labelled row')}{source}"
        return f"adapted by {adapted['method']} to {adapted['rows']:,} rows{source}"


def without_needless_code(model: SavedModel) -> SavedModel:
    """Drop a user's algorithm that predicts as ERM does: its model is usable without it."""
    algorithm = model.spec.algorithm
    if isinstance(algorithm, Code) and find_algorithm(algorithm).predict is predict_logits:
        return model.with_spec(algorithm="erm")
    return model


def write_model(path: Path, model: SavedModel) -> None:
    """Write the model's file, with a checksum."""
    header = BLANK | {"format": FORMAT, "datjax": __version__, "origin": model.origin}
    header |= {"card": model.spec.model_dump(mode="json"), "labels": model.labels}
    header |= {"history": model.history, "roles": model.roles}
    write_checked(path, safetensors.numpy.save(model.arrays, {"datjax": json.dumps(header)}))


def read_model_spec(path: Path) -> ModelSpec:
    """Return what a model's file says that the model is, without reading its weights."""
    with _opened(path) as (_, header):
        return ModelSpec.model_validate(header["card"])


def read_model(path: Path, trust: bool = False, named: Sequence[Code] = ()) -> SavedModel:
    """Open a model. Code that the file holds runs only if it is `named` too, or with `trust`.

    `named` also supplies the Python objects of which the file holds only the names.
    """
    with _opened(path) as (file, header):
        if is_altered(path.read_bytes()):
            raise ValueError("it does not match its checksum")
        arrays = {name: np.asarray(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        spec = ModelSpec.model_validate(header["card"])
        spec = _with_objects(spec, [code for code in named if isinstance(code, Object)], path)
        optional = map(header.get, ("labels", "history", "roles"))
        model = SavedModel(spec, arrays, header["origin"], *optional)
        held = (part for part in (spec.algorithm, spec.model) if isinstance(part, Plugin))
        if unnamed := " and ".join(code.file_name for code in held if not is_among(code, named)):
            require_trust(f"{path} needs the Python code of {unnamed}, which it holds.", trust)
        model.variables, model.summary, model.adaptation  # noqa: B018 (finds missing arrays now)
    return model


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield a model's file and its header. Whatever fails in the block is put down to damage."""
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            yield file, migrate_model(json.loads(file.metadata()["datjax"]), path)
    except UserError:
        raise
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged, or is no model of datjax ({first_line(error)})."
        ) from None


def _with_objects(spec: ModelSpec, objects: Sequence[Object], path: Path) -> ModelSpec:
    """Put the caller's Python objects in the places where the file has only their names."""
    for role, needed in {"algorithm": spec.algorithm, "model": spec.model}.items():
        if not isinstance(needed, Object):
            continue
        fitting = [o for o in objects if isinstance(o.value, Algorithm) == (role == "algorithm")]
        same = [code for code in fitting if code.digest == needed.digest]
        if not same and len(fitting) != 1:
            raise UserError(
                f"{path} needs its {role} {needed.name}, a Python object that no file can hold. "
                "Define it, and pass it in Python: datjax.load(path, code=OBJECT), or a list of "
                "an algorithm and a model. For the commands, train with FILE.py:NAME."
            )
        if not same:  # which another version of Python is enough to cause
            log.warning(
                "This %s differs from the %s that was trained, so predictions may too.",
                role,
                needed.name,
            )
        supplied = dataclasses.replace((same or fitting)[0], name=needed.name)
        spec = spec.model_copy(update={role: supplied})
    return spec
