"""Draws tint.png from the study tint.tar.xz, and prints the same figures as a table."""

import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

from datjax.study.results.selection import best_checkpoints
from datjax.study.store.records import read_study

HERE = Path(__file__).parent

scores: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
for chosen in best_checkpoints(read_study(HERE / "tint.tar.xz")):
    scores[chosen.result.run.method][chosen.result.hparams["tint"]].append(100 * chosen.score)

figure = Figure(figsize=(7, 3.8), layout="constrained")
axes = figure.subplots()
shades = iter(colormaps["Blues"]([0.35, 0.5, 0.65, 0.8, 1.0]))
baselines = {"erm": ("#d55e00", "s--"), "irm": ("#009e73", "^--")}
for method, by_tint in scores.items():
    tints, trials = zip(*sorted(by_tint.items()), strict=True)
    means = [statistics.fmean(found) for found in trials]
    errors = [statistics.pstdev(found) / len(found) ** 0.5 for found in trials]
    colour, style = baselines.get(method) or (next(shades), "o-")
    label = method[:3].upper() + method[3:]
    axes.errorbar(tints, means, errors, fmt=style, color=colour, markersize=4, label=label)
    print(
        f"| {label} |",
        " | ".join(f"{m:.1f} ± {e:.1f}" for m, e in zip(means, errors, strict=True)),
        "|",
    )

for level, name in ((75, "all that shape allows"), (50, "chance")):
    axes.axhline(level, color="grey", linewidth=0.8, linestyle=":", zorder=0)
    axes.annotate(
        name, (tints[-1], level), (0, 3), textcoords="offset points", ha="right", color="grey"
    )
axes.set(
    xscale="log", ylim=(5, 80), xlabel="Strength of the misleading tint", ylabel="Test accuracy (%)"
)
axes.set_title("DAT against the strength of a cue, on tinted-digits", loc="left")
axes.set_xticks(tints, map(str, tints))
axes.minorticks_off()
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside right center", frameon=False)
figure.savefig(HERE / "tint.png", dpi=140)
