"""Conditional DANN (Li et al., 2018): features that hide their domain within each class."""

import functools

from datjax.algorithms import dann

CDANN = dann.DANN._replace(init=functools.partial(dann.init, conditional=True))
