"""Plan a study and build its runs' jobs, without training. Tests reach the planner only here."""

from datjax.api.request import read_request
from datjax.study.execution.workspace import Workspace
from datjax.study.options import Machine
from datjax.study.planning.config import Config, parse, read_config
from datjax.study.planning.plan import plan_study


def plan(file=None, **flags):
    """Return the `StudySpec` of a study file, given as a path or as its table, and of flags."""
    is_table = file is None or isinstance(file, dict)
    config = parse(Config, file or {}, "file") if is_table else read_config(file)
    return plan_study(config, parse(Config, flags, "flags")).spec


def plan_call(**keywords):
    """Return the `Plan` of `datjax.run(**keywords)`, whose `spec` lists the runs."""
    return read_request(keywords).plan


def make_machine(**options):
    return Machine(**options)


def jobs_of(spec, **machine):
    """Return what builds the jobs of a spec whose data and code are all named."""
    return Workspace(spec, {}, Machine(**machine))


def jobs_of_call(**keywords):
    """Return what builds the jobs of `datjax.run(**keywords)`, on one device. It has the `spec`."""
    planned = plan_call(**keywords)
    return Workspace(planned.spec, planned.plugins, Machine(devices=1), planned.sources)
