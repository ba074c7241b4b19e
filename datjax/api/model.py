"""A trained model, for use from Python."""

import copy
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from datjax.data.inputs import Inputs, Paths
from datjax.data.labelled_examples import LabelledExamples, no_labels
from datjax.data.options import DataOptions
from datjax.data.positive_class import named_class
from datjax.errors import UserError, optional
from datjax.inference import adapting, calibrating, drift, exporting, prediction, scoring
from datjax.inference.adapting_recipe import Recipe
from datjax.inference.calibrating import Goals
from datjax.inference.decision_scores import decision_units, interval_ends
from datjax.inference.importance import Shuffling, importance, require_columns
from datjax.inference.saved import SavedModel, write_model
from datjax.reporting.outputs import output_file, write_files
from datjax.study.opening_models import open_models
from datjax.study.options import Wanted
from datjax.study.results.calibration import held_out_evidence
from datjax.study.store.records import StoredStudy, read_study
from datjax.support.files import user_path
from datjax.support.messages import abbreviate_list, in_shell, python_api, warn
from datjax.support.metrics import log_probabilities, weights_or_ones
from datjax.support.progress import counting
from datjax.training.model_spec import as_object

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


class Model:
    """A classifier or a regression with its preprocessing, from `datjax.fit` or `datjax.load`.

    An `x` is like the data that it trained on. For a table: a data frame, whose columns are found
    by name. For images: a uint8 array `[n, height, width, channel]`, or a list of paths, Pillow
    images or arrays of any sizes. Otherwise: an array with one row an example.

    A model never changes: what it returns are copies. It can be pickled, but `save` writes the
    file that later releases open.
    """

    def __init__(self, saved: SavedModel) -> None:
        self._saved = saved

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of the columns of `predict_proba` and `logits`."""
        self._saved.spec.require_classes("model.classes")
        labels = self._saved.output_names
        return np.array(labels, None if len(set(map(type, labels))) == 1 else object)

    @property
    def targets(self) -> list[str] | None:
        """The names of what a regression predicts, in the order of its columns; otherwise None."""
        quantities = self._saved.spec.quantities
        return list(quantities.names) if quantities else None

    @python_api
    def predict(self, x: Any) -> np.ndarray:
        """Return the likeliest of `classes` for each example, with a warning if `drift` finds any.

        A model with a `threshold` follows that instead. A regression gives float64 numbers in your
        units: `[example]`, or `[example, target]` for several targets.
        """
        outputs = self._watched_outputs(x)
        if self.targets:
            return outputs if len(self.targets) > 1 else outputs[:, 0]
        return self.classes[self._saved.spec.decisions.labels(outputs)]

    @python_api
    def predict_interval(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the low and the high ends of a regression's intervals, each shaped like `predict`.

        Raises:
            UserError: Unless the model is from `calibrate(study, coverage=…)`.
        """
        spec = self._saved.spec
        if not spec.quantities:
            raise UserError("predict_interval needs a regression. For classes, use predict_set.")
        if not spec.decisions.intervals:
            raise UserError("The model has no intervals. Use calibrate(study, coverage=0.9) first.")
        low, high = interval_ends(spec, self._watched_outputs(x))
        return (low, high) if len(spec.quantities.names) > 1 else (low[:, 0], high[:, 0])

    @python_api
    def predict_set(self, x: Any) -> np.ndarray:
        """Return whether each class is in each example's set, as booleans `[example, class]`.

        A set is empty where no class is likely enough.

        Raises:
            UserError: Unless the model is from `calibrate(study, coverage=…)`.
        """
        self._saved.spec.require_classes("predict_set")
        if not (sets := self._saved.spec.decisions.sets):
            raise UserError("The model has no sets. Use calibrate(study, coverage=0.9) first.")
        return sets.members(self._watched_outputs(x), np)

    @python_api
    def predict_proba(self, x: Any) -> np.ndarray:
        """Return probabilities, as `[example, class]`, with a warning if `drift` finds any."""
        self._saved.spec.require_classes("predict_proba")
        return np.exp(log_probabilities(self._watched_outputs(x)))

    @python_api
    def logits(self, x: Any) -> np.ndarray:
        """Return the scores whose softmax is `predict_proba`, as float32 `[example, class]`."""
        self._saved.spec.require_classes("logits")
        return prediction.logits(self._saved, self._batched(x))

    @python_api
    def score(
        self,
        x: Any,
        y: Any,
        domains: Any = None,
        *,
        sample_weight: Any = None,
        positive: Any = None,
    ) -> "pd.DataFrame":
        """Return every metric on labelled examples: a row for each domain, and their `average`.

        The columns are `domain`, `rows`, `trained_on`, the metrics by name, and the mean
        `confidence`. As in reports, all but `log-loss` and `brier` are in per cent. A
        regression has its own metrics, in your units. Two classes add `sensitivity`, `specificity`
        and `precision`. Sets or intervals add their `coverage`, and their `set-size` or `width`.

        Args:
            x: The examples.
            y: Each one's class or targets, or the names of those columns of a frame.
            domains: Each one's domain, or the name of that column. By default one domain, `all`,
                which is `trained_on` if the domain's column of training names any such domain.
            sample_weight: How much each one counts within its domain, or the name of that column.
            positive: The class to look for, if not the model's own `positive`.

        Raises:
            UserError: If `y` holds a class that the model does not have.
        """
        import pandas as pd

        scored = score_examples(self, self._examples(x, y, domains, sample_weight), positive)
        return pd.DataFrame(scored.rows()).astype(dict.fromkeys(scored.score_names, float))

    @python_api
    def importance(
        self,
        x: Any,
        y: Any,
        domains: Any = None,
        *,
        metric: str | None = None,
        repeats: int = Shuffling.repeats,
        seed: int = Shuffling.seed,
        across_domains: bool = False,
        sample_weight: Any = None,
    ) -> "pd.DataFrame":
        """Return how much worse the model scores when each of your columns is shuffled.

        There is a row for each `column`, the most important first. A category or a date is one
        column, and those of arrays are the entries of their last axis. `importance` is the mean
        over the domains, and `spread` its standard deviation over the shuffles. Each domain's own
        figure follows, under its name. All are in the units of `score`.

        Args:
            x: The examples, which should be ones that the model has not trained on.
            y: Their labels, as for `score`.
            domains: Their domains, as for `score`. A column is shuffled within each domain.
            metric: One of those of `score`. By default `log-loss`, or a regression's `mae`.
            repeats: How often each column is shuffled.
            seed: Another seed gives other shuffles.
            across_domains: Shuffle among all rows, which also measures a column that has one
                value in each domain.
            sample_weight: As for `score`.

        Raises:
            UserError: For a model of images.
        """
        import pandas as pd

        require_columns(self._saved)
        shuffling = Shuffling(metric, repeats, seed, across_domains)
        examples = self._examples(x, y, domains, sample_weight)
        measured = importance(self._saved, examples, shuffling, warn)
        frame = pd.DataFrame(measured.rows())
        frame = frame.astype(dict.fromkeys(frame.columns[1:], float))
        frame.attrs["metric"] = measured.metric
        return frame

    @python_api
    def drift(self, x: Any) -> "pd.DataFrame":
        """Compare `x` with the training domains: a row for each column, the furthest first.

        `measure` is the column's mean, spread or share that has drifted or comes nearest to it,
        `value` is that of `x`, and `low` and `high` are its extremes among the classes of the
        training domains. `distance` is how far `value` lies outside those, where 1 is as far as the
        domains lie from each other or as chance can take so few rows. Above 1, it has `drifted`.
        The columns of images are their colours, contrast, sharpness and saturation.

        Raises:
            UserError: For a model that is too old to have a summary of its training domains.
        """
        import pandas as pd

        return pd.DataFrame(drift.findings(self._saved, self._raw(x)))

    @python_api
    def adapt(
        self,
        x: Any,
        method: str | None = None,
        *,
        labels: Any = None,
        shares: Any = None,
        force: bool = False,
        sample_weight: Any = None,
    ) -> "Model":
        """Return a new model, fitted to examples of one new domain, with or without labels.

        A few labels gain the most, and cross-validation on them decides how much is changed.
        Adapting can be unsafe without labels, or with labels that are all of a rare class. It then
        returns this very model, and warns with the reason. An adapted model is adapted anew, from
        its trained state.

        Args:
            x: Examples of the new domain. Without labels it needs 50, and 10 for each class.
            method: How to adapt without labels: `infomax`, the default; `centre`, the default of
                a model that was trained with `centre=True`; or `prior`, where only the classes'
                shares have changed.
            labels: Each example's class or targets, as for `score`, with None or NaN where it has
                none. The labelled examples should be drawn at random.
            shares: The classes' shares in the new domain, by label or in the order of `classes`.
                Without them, `infomax` and `centre` expect those of training.
            force: Adapt even where the guard would decline.
            sample_weight: The labelled examples' weights, as for `score`.
        """
        if not isinstance(method, str | None):
            raise UserError(
                "adapt's second argument is the name of a method. Pass labels by name, as in "
                "model.adapt(x, labels=y)."
            )
        recipe = Recipe(method, shares, force, x.source if isinstance(x, Inputs) else None)
        if labels is None:
            if sample_weight is not None:
                raise UserError("sample_weight needs labels. Without them, all rows count equally.")
            attempt = attempt_adapting(self, self._raw(x), recipe)
        else:
            reader = scoring.reader(self._saved, warn).for_adapting()
            examples = reader.from_memory(x, labels, None, "labels", sample_weight)
            attempt = attempt_adapting(self, examples.raw, recipe, examples.y, examples.weights)
        if attempt.declined:
            warn(f"{attempt} The model is unchanged.")
            return self
        return Model(attempt.model)

    @property
    def adaptation(self) -> dict[str, Any] | None:
        """What the model was adapted to, or None.

        The keys are `method`, the number of `rows` that were used, their `source` if they had a
        name, any `shares` that were given, whether it was `forced`, and the share of those rows'
        predictions that `changed` from the unadapted model's; in a regression, their mean change in
        standard deviations.

        With labels there are also the number of rows that were `labelled`, the prior's `width`,
        whether it `used_unlabelled` rows, and the labelled rows' log loss or mean absolute error:
        `loss_before`, and in cross-validation `loss_after`.
        """
        return copy.deepcopy(self._saved.origin.get("adapted"))

    @python_api
    def calibrate(
        self,
        held_out: Any = None,
        y: Any = None,
        domains: Any = None,
        *,
        sensitivity: float | None = None,
        specificity: float | None = None,
        threshold: float | None = None,
        coverage: float | None = None,
        positive: Any = None,
        sample_weight: Any = None,
    ) -> "Model":
        """Return a new model, whose probabilities and decisions are fitted to held-out domains.

        A classifier always gets a `temperature`, which alone changes no predicted class. The
        keywords add a threshold, sets or intervals, and any that the model has are fitted again.
        Every domain counts alike, and `calibration` shows how each one fared.

        Args:
            held_out: A `Study`, or its path, whose runs with this model's algorithm and settings
                each held a domain out. Or else examples of domains that the model has not seen.
                Only `threshold` can do without either.
            y: Those examples' labels, as for `score`.
            domains: Those examples' domains, as for `score`.
            sensitivity: The share of positive rows that `predict` is to find, such as 0.9.
            specificity: In its place, the share of negative rows that it is to leave alone.
            threshold: In its place, the probability from which it predicts the positive class.
            coverage: The share of rows whose `predict_interval` or `predict_set` is to be right.
            positive: The class to look for, if not the model's own `positive`. A threshold that the
                model has still makes the same decisions.
            sample_weight: The examples' weights, as for `score`. A study has its own.
        """
        saved = self._with_positive(positive)
        goals = Goals(sensitivity, specificity, threshold, coverage)
        goals.check(saved.spec)
        if positive is None and (sensitivity or specificity):
            calibrating.warn_of_doubtful_positive(saved)
        if sample_weight is not None and y is None:
            raise UserError("sample_weight needs examples with their labels y.")
        if held_out is None and threshold is not None and coverage is None:
            return Model(calibrating.with_threshold(saved, threshold))
        goals = goals.with_those_of(saved.spec)
        if y is not None:
            held_out = self._examples(held_out, y, domains, sample_weight)
        if isinstance(held_out, LabelledExamples):
            evidence = calibrating.evidence_of(score_examples(self, held_out))
        elif isinstance(held_out, str | os.PathLike):
            study = read_study(user_path(held_out))
            evidence = held_out_evidence(study, saved, goals.need_predictions)
        elif isinstance(stored := getattr(held_out, "_stored", None), StoredStudy):
            evidence = held_out_evidence(stored, saved, goals.need_predictions)
        else:
            raise UserError("calibrate takes a study, or examples with their labels y.")
        return Model(calibrating.calibrated(saved, evidence, goals))

    @property
    def calibration(self) -> "pd.DataFrame | None":
        """How the threshold, sets or intervals fared on each domain that they were fitted to.

        It has the columns of `score` that are about those, and is None if the model has none.
        """
        import pandas as pd

        if not (rows := self._saved.origin.get(calibrating.CALIBRATION)):
            return None
        return pd.DataFrame(rows).astype(dict.fromkeys(decision_units(self._saved.spec), float))

    @property
    def positive(self) -> Any:
        """The one of two `classes` that thresholds and scores are about. Otherwise None."""
        spec = self._saved.spec
        return self.classes.tolist()[spec.positive_number] if spec.positive_class else None

    @property
    def threshold(self) -> float | None:
        """The probability from which `predict` gives `positive`, if `calibrate` has set one."""
        rule = self._saved.spec.decisions.threshold
        return rule.probability if rule else None

    @property
    def temperature(self) -> float:
        """What the logits have been divided by: 1, unless the model is from `calibrate`."""
        return self._saved.spec.temperature

    @python_api
    def features(self, x: Any) -> np.ndarray:
        """Return the featurizer's output, which the classifier reads, as `[example, feature]`.

        With a frozen backbone, the featurizer is the MLP that was trained on it. An ensemble
        gives its members' features side by side.
        """
        return prediction.in_batches(self._saved, self._features, self._batched(x))

    @python_api
    def prepare(self, x: Any) -> Array:
        """Return the network's input for `x`, which `apply` takes.

        Returns:
            float32 `[example, ...]`. Images are resized, scaled to [0, 1] and normalised by
                channel. Numbers are standardised as in training, and a missing one is 0. A table's
                entries are those of `input_names`.
        """
        return jax.device_put(self._saved.spec.preprocessing.apply(self._raw(x), np))

    def apply(self, params: dict[str, Any], inputs: ArrayLike) -> Array:
        """Run the network as a pure function, for `jax.jit`, `jax.grad` and `jax.vmap`.

        It runs as in evaluation: without dropout, and with batch norm's stored statistics. All of
        `inputs` are one batch, which matters to the memory needed, and to ARM and MTL, whose
        examples affect each other.

        Args:
            params: `params`, or a tree of the same shapes.
            inputs: `prepare(x)`, or an array of such rows.

        Returns:
            Logits, as `[example, class]`; or a regression's `[example, target]` in your units.

        Examples:
            ```python
            params, inputs = model.params, model.prepare(x)
            saliency = jax.grad(lambda rows: model.apply(params, rows)[:, 1].sum())(inputs)
            ```
        """
        self._check_arguments(params, inputs)
        variables, trained = dict(self._saved.variables), dict(params)
        if "backbone" in variables:
            variables["backbone"] = variables["backbone"] | {"params": trained.pop("backbone")}
        return self._apply(variables | {"params": trained}, inputs)

    @property
    def params(self) -> dict[str, Any]:
        """A copy of the weights, as nested dictionaries of JAX arrays.

        A single network has the keys `featurizer`, `classifier` (with `kernel` and `bias`), and
        those of any further networks of the algorithm. An ensemble, such as the default model of a
        table, has such a tree under each of `member0`, `member1`, and so on. A frozen model also
        has its `backbone`.
        """
        return jax.device_put(self._own_params, may_alias=False)

    @property
    def input_names(self) -> list[str] | None:
        """The name of each entry of a table's prepared row or δ. None for other data.

        The numeric columns come first, then each category as `column=category`, and then any flags
        as `column is missing`.
        """
        return self._saved.spec.preprocessing.input_names

    @property
    def deltas(self) -> dict[str, np.ndarray] | None:
        """The perturbation δ of each training domain, by the domain's name.

        None unless the algorithm keeps an additive δ, as `dat`, `uat`, `ensemble-uat` and `ldat`
        do. A δ has the shape and the units of a row of `prepare(x)`: standard deviations of a
        number, or normalised pixels. It is 0 on a table's categories and flags. With a frozen
        backbone it moves that network's standardised output instead, and has its shape.
        """
        if (deltas := self._saved.arrays.get("deltas")) is None:
            return None
        return dict(zip(self._saved.spec.training_domains, deltas.copy(), strict=True))

    @property
    def history(self) -> "pd.DataFrame":
        """The evaluations of the run that trained it, one a row, to the run's end.

        The columns are `step`, `epoch`, the means since the last evaluation of `loss` and of the
        algorithm's other figures, and each domain's scores on its training and held-out rows, such
        as `Oslo_in_acc` and `Oslo_out_acc`. `history.attrs["step"]` is the step of these weights.
        A file that is too old to hold them has no rows, unless it is opened in its run's folder.
        """
        import pandas as pd

        frame = pd.DataFrame(self._saved.history or {"step": []}, dtype=float)
        frame = frame.astype({"step": int})
        frame.attrs["step"] = self._saved.origin["step"]
        return frame

    @python_api
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, for `datjax.load` and the commands. Nothing is pickled."""
        file = output_file(path, "model").resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        write_model(file, self._saved)

    @python_api
    def export(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write the model with its preprocessing as a file that runs without datjax.

        The file is read back, and its outputs are compared with the model's before it is kept.

        Args:
            path: `NAME.onnx`, for any model but one of text. `NAME.jaxexport` gets a `jax.export`
                artefact, with its classes and its input in `FILE.json`. So does any other name,
                unless its suffix is that of another format.

        Returns:
            The files that were written.
        """
        path = user_path(path)
        exporting.check_name(path)
        suffix = path.suffix.lower()
        names = [path] if suffix == ".onnx" else [path, Path(f"{path}.json")]
        files = [output_file(name, "export") for name in names]
        if suffix == ".onnx":
            for library in ("onnx", "onnxruntime"):
                optional(library, "onnx")
            from datjax.inference.onnx.exporting import exported

            contents: Sequence[bytes] = [exported(self._saved)]
        else:
            contents = exporting.exported(self._saved)
        write_files(dict(zip(files, contents, strict=True)), "export")
        return files

    def _with_positive(self, positive: Any) -> SavedModel:
        """Return the saved model, with this as its positive class if one is named."""
        if positive is None:
            return self._saved
        self._saved.spec.require_two_classes("--positive")
        return self._saved.with_spec(positive=named_class(positive, self._saved.spec.classes))

    def _raw(self, x: Any) -> np.ndarray:
        return x.raw if isinstance(x, Inputs) else self._saved.spec.preprocessing.convert(x)

    def _batched(self, x: Any) -> np.ndarray:
        """Return the raw rows of `x`, with a warning if they will affect each other."""
        raw = self._raw(x)
        if caveat := prediction.batch_caveat(self._saved):
            warn(caveat)
        return raw

    def _watched_outputs(self, x: Any) -> np.ndarray:
        """Return logits or quantities, with a warning if the inputs have drifted."""
        raw = self._batched(x)
        if message := drift.warning(self._saved, raw):
            warn(message)
        if not in_shell():
            return prediction.logits(self._saved, raw)
        with counting("Predicting", len(raw)) as on_rows:
            return prediction.logits(self._saved, raw, on_rows)

    def _examples(self, x: Any, y: Any, domains: Any, weights: Any = None) -> LabelledExamples:
        return scoring.reader(self._saved, warn).from_memory(x, y, domains, sample_weight=weights)

    @property
    def _own_params(self) -> dict[str, Any]:
        variables = self._saved.variables
        frozen = {"backbone": variables["backbone"]["params"]} if "backbone" in variables else {}
        return {**variables["params"], **frozen}

    # These two are kept, so that a loop compiles once for each shape.

    @functools.cached_property
    def _apply(self) -> Callable[[dict[str, Any], ArrayLike], Array]:
        saved = self._saved
        return jax.jit(lambda variables, x: saved.spec.target.decode(saved.apply(variables, x)))

    @functools.cached_property
    def _features(self) -> Callable[[dict[str, Any], Any], Array]:
        return jax.jit(self._saved.features)

    def _check_arguments(self, params: Any, inputs: Any) -> None:
        shape = self._saved.spec.preprocessing.input_shape
        is_array = isinstance(inputs, Array | np.ndarray)
        if not (is_array and jnp.issubdtype(inputs.dtype, jnp.floating)):
            raise UserError(
                "apply takes an array of floats, as in apply(params, model.prepare(x))."
            )
        if inputs.shape[1:] != shape:
            raise UserError(
                f"apply takes a batch of shape (n, {', '.join(map(str, shape))}), as prepare gives "
                f"it, not {inputs.shape}. For one example, pass row[None]."
            )
        if not hasattr(params, "keys") or set(params.keys()) != set(self._own_params):
            keys = ", ".join(self._own_params)
            raise UserError(f"apply takes a tree like model.params, with the keys {keys}.")

    def __getstate__(self) -> dict[str, Any]:
        return {"_saved": self._saved}

    def __repr__(self) -> str:
        return f"<datjax.Model: {self._saved}>"


# The commands read files with options of their own, and hand what they have read to the methods.


def read_inputs(model: Model, paths: Paths, options: DataOptions) -> Inputs:
    """Read files or folders, as an `x` for the model's methods."""
    inputs = model._saved.spec.preprocessing.read(paths, options, warn)
    return inputs._replace(source=abbreviate_list([Path(path).name for path in paths]))


def outputs_of(model: Model, inputs: Inputs) -> np.ndarray:
    """Return logits or quantities, from which `predict` prints all its columns."""
    return model._watched_outputs(inputs)


def read_examples(model: Model, path: Path, options: DataOptions) -> LabelledExamples:
    """Read labelled data, for `score_examples` or `calibrate`."""
    return scoring.reader(model._saved, warn).from_file(path, options)


def read_for_adapting(
    model: Model, labelled: Paths, unlabelled: Paths, options: DataOptions
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return these files' raw rows, labels and weights. A row without a label has a gap there."""
    reader = scoring.reader(model._saved, warn).for_adapting()
    files = [reader.from_file(path, options) for path in labelled]
    parts = [(file.raw, file.y, weights_or_ones(file.weights, len(file.y))) for file in files]
    if unlabelled:
        raw = read_inputs(model, unlabelled, dataclasses.replace(options, label=None)).raw
        parts.append((raw, no_labels(len(raw), like=files[0].y), np.ones(len(raw))))
    rows, labels, weights = map(np.concatenate, zip(*parts, strict=True))
    return rows, labels, weights


def attempt_adapting(
    model: Model,
    raw: np.ndarray,
    recipe: Recipe,
    y: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> adapting.Attempt:
    """Adapt the model and say how that went, unless it declines, which is the caller's to tell."""
    attempt = adapting.adapt(model._saved, raw, recipe, y, weights)
    if in_shell() and not attempt.declined:
        log.info("%s", attempt)
    for note in attempt.notes:
        warn(note)
    return attempt


def score_examples(
    model: Model, examples: LabelledExamples, positive: Any = None
) -> scoring.Scored:
    """Return the model's outputs beside the labels, from which any score follows."""
    return scoring.scored(model._with_positive(positive), examples, warn)


@python_api
def load(
    path: str | os.PathLike[str],
    *,
    algorithm: str | None = None,
    test_domain: str | None = None,
    train_domain: str | None = None,
    trial: int | None = None,
    data: str | None = None,
    trust: bool = False,
    code: Any = (),
) -> Model:
    """Open a trained model.

    Args:
        path: A model's file, a run's folder, or a study, of whose selected models the keywords
            choose one.
        algorithm: The algorithm or variant.
        test_domain: The domain that it left out, or `"none"`.
        train_domain: The one domain that it trained on, in a single-source study.
        trial: The trial's number.
        data: The data set, in a study of several.
        trust: Run the code that a model built from your own Python file holds.
        code: For a model built from Python objects, whose file holds none of them: its module or
            its `Algorithm`, or a list of both.

    Raises:
        UserError: If there is no such model, or several. The message lists the choices.
    """
    wanted = Wanted(data, algorithm, test_domain, train_domain, trial)
    objects = list(map(as_object, code if type(code) in (list, tuple) else [code]))
    (opened,) = open_models(user_path(path), wanted, trust, objects=objects)
    return Model(opened.model)
