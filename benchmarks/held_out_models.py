"""The default model for each held-out domain of a table, which the benchmarks of adapting share."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tables import TABLES

import datjax
from datjax.inference.saved import SavedModel, read_model
from datjax.study.execution.run_data import RunData
from datjax.study.execution.workspace import Workspace
from datjax.study.options import Machine
from datjax.study.results.saved_models import model_of_run
from datjax.study.results.selection import select
from datjax.study.store.records import read_study


class HeldOut(NamedTuple):
    """A model, and the domain that it has not seen."""

    model: SavedModel
    run_data: RunData
    env: int

    @property
    def domain(self) -> str:
        return self.run_data.data.domains[self.env]

    @property
    def new_rows(self) -> np.ndarray:
        return self.run_data.data.rows(self.env)


def held_out_models(name: str, sites: Path, study: Path, **settings: Any) -> Iterator[HeldOut]:
    """Yields ERM's models of the study's first trial. A study that is missing is trained first."""
    if not study.exists():
        datjax.run(**TABLES[name].options(sites), algorithm="erm", out=study, **settings)
    stored = read_study(study)
    workspace = Workspace(stored.spec, {}, Machine())
    for result in (chosen.result for chosen in select(stored)):
        if (result.run.method, result.run.trial) == ("erm", 0):
            model = read_model(model_of_run(result.folder))
            yield HeldOut(model, workspace.run_data(result.run), *result.run.test_envs)


def parser_for(description: str | None, tables: list[str]) -> argparse.ArgumentParser:
    """Returns a parser of the arguments that say where the tables and their studies are."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sites", type=Path, help="the folder of the tables")
    parser.add_argument(
        "--studies", type=Path, default=Path("runs/tables"), help="default: runs/tables"
    )
    parser.add_argument("--only", nargs="+", choices=TABLES, default=tables)
    return parser


def markdown(headings: list[str], lines: list[list[str]]) -> str:
    every = [headings, ["---"] * len(headings), *lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in every)
