"""Conditional DANN (Li et al., 2018): features that hide their domain within each class."""

import functools

from datjax.algorithms import dann
from datjax.algorithms.base import Task
from datjax.algorithms.requirements import require_classes


def check(task: Task, hp: dann.DANNParams) -> str | None:
    require_classes(task, why="its discriminator is told the class. Use dann")
    return dann.DANN.check(task, hp)


CDANN = dann.DANN._replace(init=functools.partial(dann.init, conditional=True), check=check)
