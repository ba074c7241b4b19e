"""A report for programs: JSON, and CSV with one line for each cell."""

import json
from collections.abc import Iterator
from typing import Any

from datjax.reporting import new_domain, published
from datjax.reporting.cells import ReportedCell
from datjax.reporting.departures import departures
from datjax.reporting.document import csv_line
from datjax.reporting.report import Report, overall, rows_across
from datjax.reporting.scores import (
    Leaderboard,
    Row,
    estimate,
    names,
    on_one_domain,
    unfinished,
)
from datjax.reporting.status import run_data
from datjax.reporting.training_time import training_time, training_times

CSV_COLUMNS = (
    *("dataset", "algorithm", "test_domain", "train_domain", "rule", "metric"),
    *("mean", "stderr", "trials", "majority"),
)
CSV_TIMES = ("runs", "seconds", "seconds_per_run", "seconds_per_step")  # of a cell's own runs


def as_json(report: Report) -> str:
    final = [board for board in report.boards if not board.protocol.is_tested]
    content = {
        "cells": list(cells(report)),
        "overall": list(_overall(report)),
        "final_models": [_final(report, board, row) for board in final for row in board.rows],
        "chosen": list(_chosen(report)),
        "training_time": [
            {"dataset": name, "algorithm": label, **time._asdict()}
            for name, by_label in training_times(report).items()
            for label, time in by_label.items()
        ],
        "unfinished": [
            run_data(report.study, result) for result in unfinished(report.study.results)
        ],
        "unread": [folder.name for folder in report.study.unread],
        "datasets": {
            name: dataset.model_dump(include={"domains", "counts", "classes", "targets", "notes"})
            | {"positive": dataset.positive_class}
            for name, dataset in report.study.spec.datasets.items()
        },
        "strategy": report.study.spec.strategy,
        "ddof": report.ddof,
    }
    return json.dumps(content, indent=2) + "\n"


def as_csv(report: Report) -> str:
    """Return a line for each cell, with the columns that the report's options call for."""
    columns = list(CSV_COLUMNS)
    if report.baseline:
        columns += ["baseline", "difference", "difference_low", "difference_high"]
    if report.against_paper:
        columns += ["paper", "paper_stderr", "paper_source"]
    if any(board.adapted for board in report.boards):
        columns += ["adapted", "other_rows", "declined"]
    columns += ["warnings", "rows", "protocol", *CSV_TIMES]
    if report.against_paper:
        columns.append("paper_protocol_differences")
    columns += ["sampling_error", "new_domain_low", "new_domain_high"]
    lines = [csv_line(columns)]
    for reported in _tested(report):
        cell = _as_data(report, reported)
        gap, paper = cell.get("difference", {}), (cell.get("paper") or [{}])[0]
        flat = cell | {"baseline": gap.get("baseline"), "warnings": " ".join(cell["warnings"])}
        flat |= {f"difference_{key}": value for key, value in gap.items()}
        flat |= {f"new_domain_{key}": value for key, value in cell.get("new_domain", {}).items()}
        flat |= {f"paper_{key}": value for key, value in paper.items()}
        flat |= {"difference": gap.get("mean"), "paper": paper.get("mean")}
        flat["paper_protocol_differences"] = "; ".join(paper.get("protocol_differences", ()))
        flat |= training_time(reported.cell.results)._asdict()
        lines.append(csv_line(map(flat.get, columns)))
    return "".join(lines)


def cells(report: Report) -> Iterator[dict[str, Any]]:
    """Yield a cell for each method on each domain, and one for its average."""
    return (_as_data(report, reported) for reported in _tested(report))


def _tested(report: Report) -> list[ReportedCell]:
    return [reported for reported in report.cells if reported.board.protocol.is_tested]


def _as_data(report: Report, reported: ReportedCell) -> dict[str, Any]:
    """Return one cell as it stands in the JSON."""
    board, row, cell = reported.board, reported.row, reported.cell
    dataset = board.dataset
    content: dict[str, Any] = {
        "dataset": board.name,
        "algorithm": row.label,
        "test_domain": cell.domain,
        "rule": board.rule,
        "metric": dataset.metric,
        **reported.estimate._asdict(),
        "by_trial": cell.scores,
        "sampling_error": new_domain.sampling_error(board, cell),
        "rows": board.rows_scored(cell),
        "protocol": board.kind,
        "majority": reported.majority,
        "warnings": reported.warnings,
        "adapted": board.adapted,
    }
    if board.adapted:
        content |= {"other_rows": reported.other_rows.mean, "declined": len(reported.declined)}
    if by_labels := reported.by_labels:
        content["by_labels"] = {count: score.mean for count, score in by_labels.items()}
    if equal := board.equal_rows(cell):
        content["equal_rows"] = equal
    if subgroups := reported.subgroups:
        content["subgroups"] = {
            name: {"accuracy": accuracy, "rows": rows}
            for name, (accuracy, rows) in subgroups.items()
        }
    if cell.parts:
        content["tenth_percentile"] = board.tenth_percentile(row)
        worst = board.worst(row)
        content["worst"] = worst and {"domain": worst.domain, "mean": worst.mean}
        content |= _of_a_new_domain(report, board, row)
    content |= new_domain.description(board, cell)
    if board.protocol.by_source:
        content["train_domain"] = cell.domain
    if board.protocol.by_source and not cell.parts:
        envs = board.columns[cell.domain].test_envs
        content["test_domain"] = names(dataset, envs)
        content["by_test_domain"] = {
            dataset.domains[env]: estimate(on_one_domain(cell, env, dataset.metric)).mean
            for env in envs
        }
    if reported.baseline and reported.difference:
        content["difference"] = {
            "baseline": reported.baseline.label,
            **reported.difference._asdict(),
        }
    if report.against_paper:
        content["paper"] = [
            {
                "source": paper_row.source,
                "rule": paper_row.rule,
                **figure._asdict(),
                "protocol_differences": departures(board, row, paper_row),
            }
            for paper_row in published.published(board, row)
            if (figure := published.comparable(board, paper_row).get(cell.domain))
        ]
    return content


def _of_a_new_domain(report: Report, board: Leaderboard, row: Row) -> dict[str, Any]:
    """Return what a method's scores on the held-out domains say of another one."""
    content, reference = {}, report.reference_row(board)
    if interval := new_domain.new_domain_interval(board, row):
        content["new_domain"] = interval._asdict()
    if row is not reference and (gap := new_domain.paired_difference(board, row, reference)):
        content["difference_over_domains"] = {"baseline": reference.label, **gap._asdict()}
    return content


def _overall(report: Report) -> Iterator[dict[str, Any]]:
    """Yield each method's mean over the data sets that were run in one way."""
    for group in report.comparable_boards():
        for label, rows in rows_across(group).items():
            yield {
                "algorithm": label,
                "kind": group[0].kind,
                "adapted": group[0].adapted,
                "shifts": {board.name: board.dataset.shift for board in group},
                "rules": {board.name: board.rule for board in group},
                "domains": {board.name: list(board.columns) for board in group},
                "mean": overall(rows),
            }


def _final(report: Report, board: Leaderboard, row: Row) -> dict[str, Any]:
    """Return a final model's validation score. It has no test score."""
    reported = report.cells_of(row)[0]
    validation, stderr, trials = reported.estimate
    return {
        "dataset": board.name,
        "algorithm": row.label,
        "rule": board.rule,
        "metric": board.dataset.metric,
        "validation": validation,
        "stderr": stderr,
        "trials": trials,
        "warnings": reported.warnings,
    }


def _chosen(report: Report) -> Iterator[dict[str, Any]]:
    """Yield each chosen model's run, step, scores and settings."""
    for board, row, chosen in report.chosen():
        about = run_data(report.study, chosen.result)
        yield {key: about[key] for key in about if key not in ("status", "cause")} | {
            "algorithm": row.label,
            "rule": board.rule,
            "step": chosen.record["step"],
            "validation": board.metric.shown(
                chosen.validation if board.chosen_by.chooses else None
            ),
            "test": board.metric.shown(chosen.score),
            "settings": chosen.result.hparams,
        }
