"""The ways in which a run gets its result: the engine, an adaptation, or scikit-learn."""

from datjax.study.execution.learners import adaptation, baseline, engine
from datjax.study.execution.learners.learner import Learner
from datjax.study.store.spec import Method


def learner_of(method: Method) -> Learner:
    """Return what makes the method's runs."""
    if not method.derived:
        return engine.LEARNER
    return adaptation.LEARNER if method.is_adapted else baseline.LEARNER
