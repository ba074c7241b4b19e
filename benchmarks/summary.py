"""The benchmark's results as Markdown."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import workloads

Results = dict[str, Any]  # as written to the JSON file

MISSING = "not measured"
MODELS = {"mnist-cnn": "MNIST-CNN", "resnet18": "ResNet-18"}
ALGORITHMS = {"simultaneous": "DAT, `simultaneous`"}
SIDES = {"datjax": "datjax", "eager": "PyTorch, eager", "tuned": "PyTorch, tuned"}


def markdown(results: Results) -> str:
    tables = (
        table(("Comparison", "Measured"), ratios(results)),
        table(("Network", "Step", "In", "ms", "Peak GiB", "TFLOP/s", "Of peak"), steps(results)),
        table(("An ERM run, in seconds", "datjax, first", "datjax, later", "Eager"), runs(results)),
    )
    return "\n\n".join([heading(results), *tables])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def heading(results: Results) -> str:
    size, measured = results["size"], results["measured"].values()
    versions = sorted({found["version"] for found in measured if "version" in found})
    lines = [f"`{results['command']}` on {results['hardware']}, with {' and '.join(versions)}.", ""]
    for model in size["models"]:
        own = size[model]
        lines.append(
            f"- {MODELS[model]}: {own['examples']:,} images of {own.get('image_size', 28)} pixels, "
            f"batches of {workloads.DOMAINS[model] - 1} × {own['batch']}, runs of "
            f"{own['steps']:,} steps with an evaluation every {own['eval_every']}."
        )
    compiled = "uses" if size["compile"] else "does without"
    lines.append(
        f"- AT ascends {size['pgd_steps']} times. The tuned step {compiled} `torch.compile`."
    )
    return "\n".join(lines)


def ratios(results: Results) -> Iterator[Sequence[str]]:
    measured, size = results["measured"], results["size"]

    def ratio(above: str, below: str) -> str:
        if above not in measured or below not in measured:
            return MISSING
        return f"{measured[above]['seconds'] / measured[below]['seconds']:.2f}×"

    for model, name in MODELS.items():
        erm = f"datjax/{model}/erm"
        yield (
            f"{name}: the eager loop's ERM run over ours, inside a running study",
            ratio(f"eager/{model}/run", f"datjax/{model}/run"),
        )
        yield f"{name}: our ERM step over the tuned step", ratio(erm, f"tuned/{model}/erm")
        for algorithm in ("dat", "simultaneous"):
            label = f"{name}: {ALGORITHMS.get(algorithm, 'DAT')} over ERM"
            yield label, ratio(f"datjax/{model}/{algorithm}", erm)

    search = measured.get("datjax/search")
    yield (
        f"A cold search of {size['search']['draws']} draws, {size['search']['steps']:,} steps a "
        "run: time in which the device waits",
        f"{1 - search['busy_seconds'] / search['seconds']:.0%}" if search else MISSING,
    )
    accuracies = measured.get("datjax/precision", {})
    yield (
        f"Final accuracy of `{size['precision']['model']}`, mean ± standard deviation of "
        f"{size['precision']['seeds']} seeds",
        ", ".join(f"{name} {spread(values)}" for name, values in accuracies.items()) or MISSING,
    )


def spread(accuracies: Sequence[float]) -> str:
    deviation = f" ± {100 * statistics.stdev(accuracies):.1f}" if len(accuracies) > 1 else ""
    return f"{100 * statistics.mean(accuracies):.1f}{deviation}"


def steps(results: Results) -> Iterator[Sequence[str]]:
    size, peak = results["size"], results["peak_tflops"]
    for model in size["models"]:
        for algorithm in size[model]["algorithms"]:
            for side, side_name in SIDES.items():
                if found := results["measured"].get(f"{side}/{model}/{algorithm}"):
                    rate = workloads.step_flops(size, model, algorithm) / found["seconds"] / 1e12
                    yield (
                        *(MODELS[model], ALGORITHMS.get(algorithm, algorithm.upper()), side_name),
                        *(f"{1000 * found['seconds']:.2f}", f"{found['gigabytes']:.2f}"),
                        *(f"{rate:.3g}", f"{rate / peak:.0%}" if peak else "–"),
                    )


def runs(results: Results) -> Iterator[Sequence[str]]:
    for model in results["size"]["models"]:
        ours, eager = (results["measured"].get(f"{s}/{model}/run", {}) for s in ("datjax", "eager"))
        times = ours.get("cold_seconds"), ours.get("seconds"), eager.get("seconds")
        yield MODELS[model], *(MISSING if value is None else f"{value:.1f}" for value in times)
