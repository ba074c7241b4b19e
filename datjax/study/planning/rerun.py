"""The configuration that trains one model of a study again, alone."""

from typing import Any

from datjax.metrics import METRICS
from datjax.plugins import is_code, locate_stored
from datjax.study import archives
from datjax.study.records import Result, StoredStudy
from datjax.study.spec import CODE_SETTINGS, Rule


def rerun_config(study: StoredStudy, result: Result, rule: Rule | None = None) -> dict[str, Any]:
    """The content of a study file for `datjax run`. `rule` is by default the data set's own."""
    run, dataset, record = result.run, study.dataset(result), result.records[-1]

    def located(name: Any) -> Any:
        if not is_code(str(name)):
            return name
        archives.check_unpacked(result.folder.parent, "your own algorithm or model")
        return locate_stored(name, result.folder.parent.resolve())

    domains = {"test_domain": [dataset.domains[env] for env in run.test_envs]}
    if run.kind != "held-out":
        domains["train_domain"] = [dataset.domains[env] for env in run.train_envs(dataset)]
    config = {
        "data": dataset.location,
        "data_dir": study.spec.data_dir,
        "task": METRICS[dataset.metric].task,
        **dataset.options,
        "algorithm": located(study.spec.method(run).algorithm),
        **{key: names or "none" for key, names in domains.items()},
        "pool": run.kind in ("pooled", "forward") or None,
        "val_domain": list(dataset.val_domains) or None,
        "select": rule or dataset.rule,
        "metric": dataset.metric,
        "seed": run.trial,
    }
    # TOML has no null: an option that is not set is left out, and a setting is spelt "none".
    settings = {name: "none" if value is None else value for name, value in result.hparams.items()}
    settings |= {key: located(settings[key]) for key in CODE_SETTINGS & settings.keys()}
    given = {key: value for key, value in config.items() if value is not None}
    return given | {"set": settings | {"run_seed": record["args"]["seed"]}}
