"""datjax's algorithms as scikit-learn estimators."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, _safe_indexing, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

import datjax
from datjax.data.arrays import as_array, per_row, row_weights
from datjax.data.tabular.cells import as_texts
from datjax.data.tabular.frames import as_frame, from_rows, from_series
from datjax.errors import UserError
from datjax.inference import prediction
from datjax.support.logs import without_repeats
from datjax.support.messages import abbreviate_list
from datjax.support.metrics import log_probabilities
from datjax.support.progress import without_bars

__all__ = ["DomainClassifier", "DomainRegressor"]

SEEDS = 2**31  # a study's seeds are below this
ROWS_OF_A_SITE = 20  # groups whose median size is below this are not taken for domains


class _DomainEstimator(BaseEstimator):
    """All that does not depend on the kind of target: parameters, inputs and training.

    Every public attribute that is not fitted is a parameter. That is how any algorithm's settings
    can be given, cloned and searched, though no signature could list them.
    """

    __metadata_request__fit: ClassVar = {"domains": True, "groups": True}

    def __init__(
        self,
        algorithm: Any = None,
        *,
        steps: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        **settings: Any,
    ) -> None:
        self.algorithm = algorithm
        self.steps = steps
        self.random_state = random_state
        self.__dict__.update(settings)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, with every setting that has been given."""
        return {name: value for name, value in vars(self).items() if _is_parameter(name)}

    def set_params(self, **params: Any) -> Self:
        """Set arguments or settings, also new ones. `fit` refuses a name that is neither."""
        if wrong := [name for name in params if not _is_parameter(name)]:
            raise UserError(
                f"Invalid parameter {abbreviate_list(wrong)} for {type(self).__name__}."
            )
        self.__dict__.update(params)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _inputs(self, x: Any, reset: bool) -> Any:
        """Validate `x`. A frame with names or text stays a frame, and all else is an array."""
        if vars(self).get("text") and as_frame(x) is None:
            x = as_array(x)
            x = x[:, None].astype(object) if x.ndim == 1 else x
        if (frame := as_frame(x)) is not None and not _is_bare(frame):
            return validate_data(self, frame, reset=reset, skip_check_array=True)
        x = validate_data(
            self,
            x,
            reset=reset,
            dtype=None if _holds_text(x) else "numeric",
            accept_sparse="csr",
            ensure_all_finite="allow-nan",
            allow_nd=True,
        )
        # An array has all the columns that `fit` was given, of which the model may not need some.
        names = getattr(self, "feature_names_in_", None)
        return x if names is None else from_rows(as_array(x), names)

    def _train(
        self, x: Any, y: np.ndarray, domains: Any, groups: Any, sample_weight: Any, task: str
    ) -> datjax.Model:
        """Call `datjax.fit` quietly, with the parameters as its keywords."""
        settings: dict[str, Any] = self.get_params() | {"task": task}
        if "seed" in settings:
            raise UserError("An estimator takes its seed as random_state.")
        if sample_weight is not None:
            settings["sample_weight"] = sample_weight
        if settings["steps"] is None:
            del settings["steps"]
        seed = settings.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(SEEDS, dtype=np.int64)
        # A search over `np.logspace` or a SciPy distribution gives NumPy's scalars.
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in settings.items()}
        if domains is None and groups is not None and _can_be_domains(groups, len(y)):
            domains = groups
        domains = np.zeros(len(y), int) if domains is None else per_row(domains, "domains", len(y))
        if groups is not None and _are_whole_domains(per_row(groups, "groups", len(y)), domains):
            groups = None
        with without_bars(), without_repeats():
            return datjax.fit(x, y, domains, groups=groups, seed=int(seed) % SEEDS, **plain)


class DomainClassifier(ClassifierMixin, _DomainEstimator):
    """`datjax.fit` as a scikit-learn classifier.

    With metadata routing on, `fit` asks for `domains` and `groups` without being told to. It
    shows no progress, and gives each warning about the data once in a process.

    Args:
        algorithm: Whatever `datjax.fit` takes as one, such as a name from `datjax list`. The
            default is ERM, or DAT if you give one of its settings, such as `eps`.
        steps: Updates of the network. None chooses by the size of the data.
        random_state: The seed of the split, the initial weights and the batches. An integer gives
            the model of `datjax.fit` with that `seed`. None or a `RandomState` draws one.
        **settings: Any other keyword of `datjax.fit`: `eps=0.5`, `lr=1e-3`, `width=64`,
            `metric="auroc"`, `positive="died"`, ... `set_params` and searches may name ones that
            were not given here.

    Attributes:
        classes_: The labels, sorted, in the order of `predict_proba`'s columns.
        model_: The `datjax.Model`, to save, export or look into.
        n_features_in_: The number of columns of `X`.
        feature_names_in_: Their names, if `X` was a frame whose columns have text names.

    Examples:
        ```python
        sklearn.set_config(enable_metadata_routing=True)
        search = GridSearchCV(DomainClassifier("dat"), {"eps": [0.1, 1]}, cv=LeaveOneGroupOut())
        search.fit(x, y, groups=site)
        ```
    """

    def fit(
        self, X: Any, y: Any, domains: Any = None, groups: Any = None, sample_weight: Any = None
    ) -> Self:
        """Train on all domains, and keep the weights that do best on held-out parts of them.

        Args:
            X: A data frame, which may hold text and gaps; numbers `[n, ...]`, dense or sparse,
                with NaN for what is missing; or uint8 images `[n, height, width, channel]`.
            y: Each row's class.
            domains: Each row's site, device or source. Without it, `groups` names the domains
                if their median size is 20 rows or more. Otherwise all rows are one domain,
                which an algorithm that compares domains refuses.
            groups: Rows that share a value, such as a patient's, stay on one side of the split
                that chooses the weights. Groups that are whole domains, as for
                `LeaveOneGroupOut`, cannot, and are left to the splitter.
            sample_weight: How much each row counts within its domain. Rows are drawn in
                proportion to it, and those of weight 0 are left out.

        Returns:
            This estimator.
        """
        x, y = self._inputs(X, reset=True), column_or_1d(from_series(y), warn=True)
        check_consistent_length(x, y)
        check_classification_targets(y)
        x, y, domains, groups, sample_weight = _counting(x, y, domains, groups, sample_weight)
        classes = np.unique(y)
        if len(classes) < 2:
            raise UserError("y has only one class. A classifier needs two or more.")
        model = self._train(x, y, domains, groups, sample_weight, "classification")
        self._columns, self.classes_, self.model_ = _columns(model, classes), classes, model
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities, as `[example, class]` in the order of `classes_`."""
        check_is_fitted(self)
        # `logits` does not warn of drift, as every fold that holds a domain out might.
        logits = self.model_.logits(self._inputs(X, reset=False))
        return np.exp(log_probabilities(logits))[:, self._columns]

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest of `classes_` for each example."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


class DomainRegressor(MultiOutputMixin, RegressorMixin, _DomainEstimator):
    """`datjax.fit(task="regression")` as a scikit-learn regressor, of one target or several.

    Its arguments and attributes are those of `DomainClassifier`, without `classes_`.
    """

    def fit(
        self, X: Any, y: Any, domains: Any = None, groups: Any = None, sample_weight: Any = None
    ) -> Self:
        """Train as `DomainClassifier.fit` does, on numbers `y`: `[n]` or `[n, target]`."""
        x = self._inputs(X, reset=True)
        if y is None:
            raise UserError("DomainRegressor requires y to be passed, but the target y is None.")
        values = check_array(from_series(y), ensure_2d=False, dtype=np.float64, input_name="y")
        check_consistent_length(x, values)
        x, values, domains, groups, weights = _counting(x, values, domains, groups, sample_weight)
        named = values if (frame := as_frame(y)) is None else from_rows(values, list(frame.columns))
        self.model_ = self._train(x, named, domains, groups, weights, "regression")
        self._shape = values.shape[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return predictions in the units of `y`, and with as many axes."""
        check_is_fitted(self)
        raw = self.model_._raw(self._inputs(X, reset=False))  # without a warning of drift
        return prediction.logits(self.model_._saved, raw).reshape(-1, *self._shape)


def _counting(x: Any, y: np.ndarray, domains: Any, groups: Any, weights: Any) -> list[Any]:
    """Return the arguments without rows of weight 0, as bagging may give a whole class or site."""
    if weights is None:
        return [x, y, domains, groups, None]
    weights = row_weights(weights, len(y))
    domains = None if domains is None else per_row(domains, "domains", len(y))
    groups = None if groups is None else per_row(groups, "groups", len(y))
    parts, rows = [x, y, domains, groups, weights], np.flatnonzero(weights)
    if len(rows) == len(y):
        return parts
    return [None if part is None else _safe_indexing(part, rows) for part in parts]


def _is_parameter(name: str) -> bool:
    return not (name.startswith("_") or name.endswith("_") or "__" in name)


def _is_bare(frame: Any) -> bool:
    """Return whether a frame holds only numbers, in columns without names."""
    has_names = any(isinstance(name, str) for name in frame.columns)
    return not has_names and all(dtype.kind in "iuf" for dtype in frame.dtypes)


def _holds_text(x: Any) -> bool:
    is_cells = isinstance(x, np.ndarray) and x.dtype.kind in "OU"
    return is_cells and any(isinstance(cell, str) for cell in x.flat)


def _can_be_domains(groups: Any, rows: int) -> bool:
    """Return whether groups are sites, and not units as small as a patient's few visits."""
    _, sizes = np.unique(as_texts(per_row(groups, "groups", rows)), return_counts=True)
    return bool(np.median(sizes) >= ROWS_OF_A_SITE)


def _are_whole_domains(groups: np.ndarray, domains: np.ndarray) -> bool:
    """Return whether each domain lies within one group."""
    names = as_texts(domains)
    return len(set(zip(names, as_texts(groups), strict=True))) == len(set(names))


def _columns(model: datjax.Model, classes: np.ndarray) -> list[int]:
    """Return where the model, which sorts text without regard to case, has each of `classes`."""
    known = as_texts(model.classes).tolist()
    if len(known) != len(classes) or set(known) != set(names := as_texts(classes)):
        raise UserError(
            f"datjax reads the labels {abbreviate_list(list(map(repr, classes.tolist())))} as the "
            f"classes {abbreviate_list(known)}. Spell each class in one way, and leave none empty. "
            "To take each spelling as a class, pass verbatim=True."
        )
    return [known.index(name) for name in names]
