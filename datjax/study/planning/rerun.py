"""The configuration that trains one model of a study again, alone."""

from typing import Any

from datjax.data.options import DataOptions
from datjax.study.store import archives
from datjax.study.store.records import Result, StoredStudy
from datjax.support.declarations import declared_options
from datjax.support.metrics import METRICS
from datjax.support.plugins import STORED_OBJECT, is_code, locate_stored, read_stored

# Any other key among a stored study's options could bring code into the file, as `variant` does.
READING_OPTIONS = declared_options(DataOptions)


def rerun_config(study: StoredStudy, result: Result, rule: str | None = None) -> dict[str, Any]:
    """Return the content of a study file for `datjax run`. `rule` defaults to the data set's."""
    run, dataset, record = result.run, study.dataset(result), result.records[-1]
    method = study.spec.method(run)

    def located(name: Any) -> Any:
        if not is_code(str(name)):
            return name
        if not STORED_OBJECT.fullmatch(str(name)):
            archives.check_unpacked(result.folder.parent, "your own algorithm or model")
            read_stored(str(name), result.folder.parent)  # which refuses a copy that has changed
        return locate_stored(name, result.folder.parent.resolve())

    domains = {"test_domain": [dataset.domains[env] for env in run.test_envs]}
    if run.protocol.in_sets or run.protocol.by_source:
        domains["train_domain"] = [dataset.domains[env] for env in run.train_envs(dataset)]
    depends_on_positive = METRICS[dataset.metric].of_positive
    config = {
        "data": dataset.location,
        "data_dir": study.spec.data_dir,
        "task": METRICS[dataset.metric].task,
        **{name: value for name, value in dataset.options.items() if name in READING_OPTIONS},
        "positive": dataset.positive_class if depends_on_positive else dataset.positive,
        "former_rules": [str(rule) for rule in dataset.former_rules] or None,
        "algorithm": located(method.algorithm),
        **{key: names or "none" for key, names in domains.items()},
        "pool": run.protocol.in_sets or None,
        "val_domain": list(dataset.val_domains) or None,
        "select": rule or dataset.rule,
        "metric": dataset.metric,
        "seed": run.trial,
    }
    # TOML has no null: an option that is not set is left out, and a setting is spelt "none".
    values = study.spec.values(run) | result.hparams
    settings = {name: "none" if value is None else value for name, value in values.items()}
    settings = {name: located(method.pinned(value)) for name, value in settings.items()}
    options = {key: value for key, value in config.items() if value is not None}
    return options | {"set": settings | {"run_seed": record["args"]["seed"]}}
