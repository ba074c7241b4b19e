"""Refusing, before training, a task or settings with which an algorithm cannot work."""

import functools
from collections.abc import Callable
from typing import Any

from datjax.algorithms.base import HParams, Task
from datjax.errors import UserError


def require(task: Task, hp: HParams, *, domains: int = 1, examples: int = 1, why: str) -> None:
    """Refuse fewer training domains, or fewer examples of each in a batch, than are needed."""
    if task.num_domains < domains:
        raise UserError(f"it needs at least {domains} training domains, because {why}.")
    if hp.batch_size < examples:
        raise UserError(f"it needs a batch_size of at least {examples}, because {why}.")


def needs(*, domains: int = 1, examples: int = 1, why: str) -> Callable[[Task, Any], None]:
    """Return the `check` of an algorithm that only has something to `require`."""
    return functools.partial(require, domains=domains, examples=examples, why=why)


def require_images(task: Task, why: str) -> None:
    if len(task.input_shape) != 3:
        raise UserError(f"it needs images, because {why}.")


def require_classes(task: Task, why: str) -> None:
    if task.regression:
        raise UserError(f"it needs classes, because {why}.")


def require_numeric(task: Task, hp: HParams) -> None:
    if task.numeric == 0:
        raise UserError("it perturbs numeric columns, and this table has none.")
