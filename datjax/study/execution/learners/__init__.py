"""The ways in which a run gets its result: the engine, adapting, combining, or scikit-learn."""

from datjax.study.execution.learners import adaptation, baseline, combination, engine
from datjax.study.execution.learners.learner import Learner
from datjax.study.store.spec import Method


def learner_of(method: Method) -> Learner:
    """Return what makes the method's runs."""
    if not method.derived:
        return engine.LEARNER
    if method.is_combined:
        return combination.LEARNER
    return adaptation.LEARNER if method.is_adapted else baseline.LEARNER
