"""A study's results, for use from Python. Reading them loads no JAX."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from datjax.errors import UserError
from datjax.reporting.formats import Destinations, render, write_report
from datjax.reporting.report import make_report
from datjax.study.results.combining import combined
from datjax.study.results.domainbed import read_results
from datjax.study.store.records import StoredStudy
from datjax.support.files import user_path
from datjax.support.messages import python_api

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from datjax.api.model import Model
    from datjax.support.plugins import Object

Location = str | os.PathLike[str]


class Made(NamedTuple):
    """What a study that was made in this process has beside its folder."""

    objects: Sequence["Object"]
    data: Any  # if they are in memory
    scratch: Any  # a temporary folder, which lasts as long as this does


class Study:
    """The results of `datjax.run`, as they were when this was made. A notebook shows their table.

    Args:
        path: A study's folder or `.tar.xz`, or a sweep of DomainBed's.
        *others: Further studies of the same data, whose methods become further rows. Two that
            differ under one name are told apart by their folders' names.

    Examples:
        >>> Study("runs/baselines", "runs/mine").scores()  # doctest: +SKIP
    """

    @python_api
    def __init__(self, path: Location, *others: Location) -> None:
        self._stored = combined([read_results(user_path(location)) for location in (path, *others)])
        self._made: Made | None = None

    @classmethod
    def _of(cls, stored: StoredStudy, made: Made | None = None) -> Self:
        study = cls.__new__(cls)
        study._stored, study._made = stored, made
        return study

    @property
    def folder(self) -> Path:
        """The folder that holds the study, or the first of several."""
        return self._stored.folder

    @python_api
    def scores(
        self, select: str | Sequence[str] | None = None, *, baseline: str | None = None
    ) -> "pd.DataFrame":
        """Return a row for each algorithm and test domain, and for its `average` over them.

        The columns are those of a cell in the report's JSON. `mean` and `stderr` are in the
        metric's unit: per cent, except for `log-loss`, `brier` and a regression's.

        Args:
            select: The rule that chooses draw and checkpoint, if not the study's own. Several
                rules give a row each.
            baseline: An algorithm from which to add each other one's paired `difference`.
        """
        from datjax.reporting import frames

        return frames.scores(make_report(self._stored, select, baseline=baseline))

    @python_api
    def runs(self) -> "pd.DataFrame":
        """Return a row for each run: its status, its best checkpoint's scores, and its settings.

        `validation` and `test` are in the unit of `scores`, and `chosen` marks the runs that it
        counts.
        """
        from datjax.reporting import frames

        return frames.runs(self._stored)

    @python_api
    def records(self) -> "pd.DataFrame":
        """Return a row for each evaluation of each run, with the columns of `Model.history`.

        Its column `folder` joins it to `runs`.
        """
        from datjax.reporting import frames

        return frames.records(self._stored)

    @python_api
    def predictions(self) -> "pd.DataFrame":
        """Return what each chosen model predicted for each scored row of its test domains.

        The columns are `algorithm`, `trial`, `test_domain`, `row`, `label`, `prediction`, and
        `p(CLASS)` for each class. `row` is the position in your table or arrays, counted from 0.
        Classes are given as text. With several targets, each has a `label(NAME)` and a
        `prediction(NAME)`. Images and recordings also have their `file`.

        Raises:
            UserError: If an earlier release trained the study, or it is read from an archive.

        Examples:
            ```python
            study.predictions().join(patients.reset_index(drop=True), on="row")
            ```
        """
        from datjax.reporting import held_out_rows

        return held_out_rows.as_frame(make_report(self._stored))

    @python_api
    def model(
        self,
        algorithm: str | None = None,
        test_domain: str | None = None,
        *,
        train_domain: str | None = None,
        trial: int | None = None,
        data: str | None = None,
        trust: bool = False,
        code: Any = (),
    ) -> "Model":
        """Return one of the selected models. The arguments are those of `datjax.load`.

        Give only those that tell it from the others. A study that `run` returned needs neither
        `trust` nor `code`.
        """
        from datjax.api.model import load

        self._require_own_models()
        if self._made:
            trust, code = True, [own.value for own in self._made.objects]
        wanted: dict[str, Any] = {"algorithm": algorithm, "test_domain": test_domain}
        wanted |= {"train_domain": train_domain, "trial": trial, "data": data}
        return load(self.folder, trust=trust, code=code, **wanted)

    @python_api
    def report(
        self,
        format: str | None = None,
        *,
        select: str | Sequence[str] | None = None,
        baseline: str | None = None,
        against: str | None = None,
        rows: str | Sequence[str] | None = None,
        rename: Mapping[str, str] | Sequence[str] | None = None,
        label: str | None = None,
        ddof: int | None = None,
        out: Location | None = None,
        figures: Location | None = None,
        figure_format: str | None = None,
        settings: Location | None = None,
        predictions: Location | None = None,
    ) -> str:
        """Return the text that `datjax report` prints, with its audits and warnings.

        Args:
            format: `table`, `markdown`, `latex`, `html`, `csv` or `json`. By default a table, or
                as the suffix of `out` says.
            select: The rule that chooses draw and checkpoint, if not the study's own. Several
                rules stand side by side.
            baseline: An algorithm from which to add paired differences.
            against: `"paper"` adds the published figures, and names every departure from the
                paper's protocol. It loads JAX, to find the paper's settings.
            rows: The rows to show, in their order. By default all.
            rename: A new name for each of some rows, as in `{"erm": "ERM"}` or `["erm=ERM"]`.
            label: LaTeX's label for the first table. The other tables' labels begin with it.
            ddof: The standard error's σ divides by trials − `ddof`. By default 1, or 0 under a
                preset.
            out: A file to write it to as well.
            figures: A folder for all the figures.
            figure_format: `png`, which is the default, `pdf` or `svg`.
            settings: A folder for a study file that reruns each chosen model.
            predictions: A CSV file for the frame of `predictions`.
        """
        report = make_report(self._stored, select, ddof, baseline, against, rows, rename)
        destinations = Destinations(
            *(user_path(path) if path else None for path in (out, figures, settings, predictions))
        )
        return write_report(report, format, destinations, figure_format, label)

    @python_api
    def plot(
        self,
        kind: str = "domains",
        *,
        algorithm: str | None = None,
        data: str | None = None,
        select: str | None = None,
        rows: str | Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> "Figure":
        """Return a Matplotlib figure, which a notebook shows and `savefig` writes.

        Args:
            kind: `domains`: the scores by test domain. `curves`: the chosen runs' learning curves.
                `penalties`: the terms of Proposition 1 by step, if `watch_penalties` was set.
                `draws`: the score to expect of a search with fewer draws.
                `labels`: the score against the number of labels, after `adapt="labels"`.
                `settings`: an algorithm's scores against each setting that was searched.
            algorithm: Draws this one alone, by its new name if it has one. `settings` needs it if
                several were searched.
            data: The data set, in a study of several.
            select: The rule that chooses draw and checkpoint, if not the study's own.
            rows: The algorithms to draw, in their order. By default all.
            rename: A new name for each of some algorithms.
        """
        from datjax.reporting.figures import one_figure

        report = make_report(self._stored, select, rows=rows, rename=rename)
        return one_figure(report, kind, algorithm, data)

    @python_api
    def explain(
        self,
        *images: Location,
        sample: int | None = None,
        from_domain: str | Sequence[str] = (),
        seed: int | None = None,
        deltas: bool = False,
        class_name: str | None = None,
        algorithm: str | Sequence[str] | None = None,
        test_domain: str | None = None,
        train_domain: str | None = None,
        trial: int | None = None,
        data: str | None = None,
        data_dir: Location | None = None,
        trust: bool = False,
        out: Location | None = None,
    ) -> "Figure":
        """Return the figure of `datjax explain`: the algorithms' Grad-CAM maps, and their δs.

        `test_domain`, `train_domain`, `trial`, `data` and `trust` choose the models, as in `model`.
        `test_domain` may also be `each`.

        Args:
            *images: Files, folders or arrays to explain. For models of a table, one file of
                labelled rows: the figure then shows the importance of its columns.
            sample: In their place, how many images to draw at random from each test domain.
            from_domain: The domains to draw them from, if not the test domains.
            seed: Another seed draws other images, or other shuffles.
            deltas: Adds each training domain's perturbation.
            class_name: The class to explain, if not the predicted one.
            algorithm: The algorithms to set side by side. By default all.
            data_dir: Where the benchmarks are, if they have moved since training.
            out: A `.png`, `.pdf` or `.svg` file to write it to as well.
        """
        from datjax.data.options import DataOptions
        from datjax.reporting.explaining import explain_models, make_sample
        from datjax.study.options import Wanted

        self._require_own_models()
        algorithms = algorithm if isinstance(algorithm, str | None) else ",".join(algorithm)
        domains = [from_domain] if isinstance(from_domain, str) else from_domain
        return explain_models(
            self.folder,
            Wanted(data, algorithms, test_domain, train_domain, trial),
            inputs=[os.fspath(image) for image in images],
            sample=make_sample(sample, domains, seed),
            shuffling={} if seed is None or sample else {"seed": seed},
            class_name=class_name,
            deltas=deltas,
            options=DataOptions(user_path(data_dir) if data_dir else None),
            out=user_path(out) if out else None,
            trust=trust or bool(self._made),
            objects=self._made.objects if self._made else (),
        ).figure

    def _require_own_models(self) -> None:
        if any(result.folder.parent != self.folder for result in self._stored.results):
            raise UserError("For a model, open only the study that holds it.")

    def __repr__(self) -> str:
        return self.report().rstrip()

    @python_api
    def _repr_html_(self) -> str:
        return render(make_report(self._stored), "notebook")
