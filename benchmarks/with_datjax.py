"""Measurements of datjax on one device, through the code that `datjax run` uses."""

import dataclasses
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import workloads
from workloads import Size

from datjax.data.domains import DomainData
from datjax.data.splits import Split
from datjax.study.execution.strategies import by_compiled_step
from datjax.study.execution.workspace import Workspace
from datjax.study.launch.running import run_study
from datjax.study.options import Machine
from datjax.study.planning.config import Config, parse
from datjax.study.planning.plan import Plan, plan_study
from datjax.study.store.records import Result, read_study
from datjax.support.timing import timed
from datjax.training import evaluation
from datjax.training.compiled import call
from datjax.training.loop import Hooks, Job, Training
from datjax.training.step import Steps, advance


def plan_for(folder: Path, size: Size, model: str, settings: dict[str, Any], **rest: Any) -> Plan:
    """A study of ERM on the made-up data, unless `rest` says otherwise."""
    own = size[model]
    fixed = {"holdout": workloads.HOLDOUT, "eval_every": own["eval_every"], "steps": own["steps"]}
    data = "cmnist"
    if model == "resnet18":
        data = str(folder / "photos")
        fixed |= {"weights": "none", "batch_norm": "frozen", "image_size": own["image_size"]}
    default = {"batch_size": own["batch"], "lr": workloads.RATES[model]}
    study = {"data": data, "model": model, "algorithm": "erm", "set": fixed | settings}
    config = parse(Config, study | {"default": default} | rest, "the benchmark")
    plan = plan_study(Config(), config, folder / "cache")
    if model == "resnet18":
        return plan
    source = plan.sources[data]
    made_up = DomainData(source.domains, ("0", "1"), *workloads.digits(own["examples"]))
    source = dataclasses.replace(source, load=lambda options, trial: made_up)
    return dataclasses.replace(plan, sources={data: source})


def cold_study(plan: Plan, folder: Path) -> tuple[float, list[Result]]:
    """Its seconds and its results, with nothing decoded or compiled beforehand."""
    scratch = Path(tempfile.mkdtemp(dir=folder))
    machine = Machine(cache_dir=scratch / "cache", devices=1, dedicated=True)
    began = time.perf_counter()
    run_study(plan, scratch / "study", machine)
    seconds, results = time.perf_counter() - began, read_study(scratch / "study").results
    if stopped := [result for result in results if result.status != "done"]:
        raise RuntimeError(f"{stopped[0].run.name} did not finish: {stopped[0].outcome}")
    return seconds, results


def workspace_for(plan: Plan, folder: Path) -> Workspace:
    machine = Machine(cache_dir=folder / "cache", devices=1)
    return Workspace(plan.spec, plan.plugins, machine, plan.sources)


def step(folder: Path, size: Size, model: str, algorithm: str) -> dict[str, Any]:
    """The engine's own `step_time`, which includes sampling and ends when the device has."""
    window = size["window"]
    settings = {"eval_every": window, "steps": 1 + window * (1 + size["windows"])}
    settings |= {"at": {"pgd_steps": size["pgd_steps"]}}.get(algorithm, {})
    if algorithm == "simultaneous":
        algorithm, settings = "dat", settings | {"order": "simultaneous"}
    plan = plan_for(folder, size, model, settings, algorithm=algorithm)
    job, _ = workspace_for(plan, folder).job(plan.spec.runs[0])
    first_split = {0: Split(*(rows[:1] for rows in job.splits[0]))}
    with timed(time.time()) as seconds:
        training = Training(dataclasses.replace(job, splits=first_split), Hooks())
        training.run()
    placement, windows = job.program.placement, training.progress.records[2:]
    return {
        "seconds": statistics.median(record["step_time"] for record in windows),
        "compile_seconds": seconds["compiling"],
        "gigabytes": placement.peak_gigabytes() or workloads.host_gigabytes(),
        "device": placement.devices[0].device_kind,
        "version": f"JAX {jax.__version__}",
    }


def run(folder: Path, size: Size, model: str) -> dict[str, Any]:
    """Two runs of a study. The first also decodes the data and compiles."""
    plan = plan_for(folder, size, model, {})
    spec = plan.spec.model_copy(update={"runs": plan.spec.runs[1::-1]})
    seconds, (_, second) = cold_study(dataclasses.replace(plan, spec=spec), folder)
    warm = second.outcome["seconds"]
    evaluated = [record["step"] for record in second.records]
    return {"seconds": warm, "cold_seconds": seconds - warm, "evaluated": evaluated}


def search(folder: Path, size: Size) -> dict[str, Any]:
    """A cold search, and the time that its steps and evaluations take back to back."""
    own = size["search"]
    batches = {"batch_size": {"log2": [3, math.log2(own["largest_batch"])]}}
    # Rates at which no run diverges, since one that did would end early.
    ranges = batches | {"lr": {"log10": [-4.5, -3]}}
    plan = plan_for(
        folder, size, "mnist-cnn", {"steps": own["steps"]}, draws=own["draws"], search=ranges
    )
    seconds, results = cold_study(plan, folder)
    workspace, busy = workspace_for(plan, folder), 0.0
    groups = by_compiled_step(workspace, plan.spec.runs)
    for group in groups:
        one_step, one_evaluation = device_seconds(workspace.job(group[0])[0], size["window"])
        busy += len(group) * (own["steps"] * one_step + len(results[0].records) * one_evaluation)
    counts = {"runs": len(results), "compiled_steps": len(groups)}
    return {"seconds": seconds, "busy_seconds": busy} | counts


def device_seconds(job: Job, window: int) -> tuple[float, float]:
    """Of a step and of an evaluation, with the host's work done beforehand or left out."""
    training, placement = Training(job, Hooks()), job.program.placement
    length, calls = training.length, math.ceil(window / training.length)
    (examples,) = job.loader.send([job.sampler.batches(range(length))], placement, axis=1)
    steps = placement.put(np.ones(length, np.float32)), placement.put(np.int32(length))
    evaluator = evaluation.Evaluator(job.program, job.loader, evaluation.scored_parts(job.splits))
    given, carry = (training.hp, training.keys.step, training.table), training.carry
    for _ in ("warm", "timed"):
        began = time.perf_counter()
        for _ in range(calls):
            batches = Steps(examples, steps[0])
            carry, _ = call(advance, job.program, *given, carry, batches, steps[1], donate=(3,))
        jax.block_until_ready(carry)
        stepped = time.perf_counter()
        evaluator.logits(training.hp, carry.weights, pause=lambda: None)
    return (stepped - began) / (calls * length), time.perf_counter() - stepped


def precision(folder: Path, size: Size) -> dict[str, Any]:
    """For each precision, every seed's last accuracy on the test domain."""
    own, names = size["precision"], ["float32", "bfloat16"]
    study = {
        "data": "tinted-digits",
        "model": own["model"],
        "trials": own["seeds"],
        "set": {
            "grey": True,
            "steps": own["steps"],
            "eval_every": own["steps"],
            "eval_limit": 4096,
        },
        "variant": {name: {"algorithm": "erm", "set": {"precision": name}} for name in names},
    }
    _, results = cold_study(plan_study(Config(), parse(Config, study, "the benchmark")), folder)
    found: dict[str, list[float]] = {name: [] for name in names}
    for result in results:
        accuracy = result.records[-1][f"env{result.run.test_envs[0]}_in_acc"]
        found[result.hparams["precision"]].append(accuracy)
    return found


if __name__ == "__main__":
    workloads.answer({"step": step, "run": run, "search": search, "precision": precision})
