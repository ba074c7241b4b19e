"""The peer of searches.py: the runs of a DAT search in PyTorch, with one process for each core.

Takes the folder that searches_export.py wrote, and prints one line of JSON.
"""

import json
import math
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import workloads
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, normalize

Run = dict[str, Any]
Network = Callable[[Sequence[Tensor], Tensor], Tensor]

EVALUATION_BATCH = 2048
EMA_SHARE = 0.001
TABLES: dict[str, dict[str, Tensor]] = {}  # read before the fork, so that workers share them


def fresh_weights(widths: Sequence[int], glorot: bool) -> Iterator[Tensor]:
    for number, (ins, outs) in enumerate(pairwise(widths), start=2):
        layer = torch.nn.Linear(ins, outs)
        if glorot and number < len(widths):
            torch.nn.init.xavier_uniform_(layer.weight, math.sqrt(2))
            torch.nn.init.zeros_(layer.bias)
        yield from layer.parameters()


def mlp(weights: Sequence[Tensor], x: Tensor) -> Tensor:
    for index in range(0, len(weights) - 2, 2):
        x = linear(x, weights[index], weights[index + 1]).relu_()
    return linear(x, weights[-2], weights[-1])


class DAT:
    """Every domain's δ ascends, and then Adam takes a step at the new δ."""

    def __init__(
        self,
        network: Network,
        weights: Sequence[Tensor],
        deltas: Tensor,
        hparams: dict[str, Any],
        bounds: Tensor | None = None,
        movable: Tensor | None = None,
    ) -> None:
        self.network, self.weights, self.deltas = network, weights, deltas
        self.eps, self.alpha = hparams["eps"], hparams["alpha"]
        self.bounds, self.movable = None if bounds is None else tuple(bounds), movable
        # Views without gradients, so that the ascent computes none for the weights.
        self.fixed = [weight.detach() for weight in weights]
        self.adam = torch.optim.Adam(
            weights, hparams["lr"], weight_decay=hparams["weight_decay"], fused=True
        )

    def loss(self, weights: Sequence[Tensor], deltas: Tensor, x: Tensor, y: Tensor) -> Tensor:
        moved = (x + deltas[:, None]).flatten(0, 1)
        moved = moved.clamp(*self.bounds) if self.bounds else moved
        return cross_entropy(self.network(weights, moved), y.flatten())

    def step(self, x: Tensor, y: Tensor) -> Tensor:
        """On `[domain, example, input]`."""
        deltas = self.deltas.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(self.loss(self.fixed, deltas, x, y), deltas)
        gradient = gradient if self.movable is None else gradient.mul_(self.movable)
        self.deltas.add_(normalize(gradient), alpha=self.alpha).renorm_(2, 0, self.eps)
        loss = self.loss(self.weights, self.deltas, x, y)
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        return loss.detach()


@torch.inference_mode()
def accuracies(weights: Sequence[Tensor], table: dict[str, Tensor]) -> list[list[float]]:
    """Of each domain's `in` and `out` split, which lie end to end."""
    guesses = [mlp(weights, x).argmax(1) for x in table["x"].split(EVALUATION_BATCH)]
    right = (torch.cat(guesses) == table["y"]).float().split(table["sizes"].flatten().tolist())
    return torch.stack([split.mean() for split in right]).view(-1, 2).tolist()


def train(run: Run) -> dict[str, Any]:
    torch.manual_seed(run["seed"])
    table, hparams, steps = TABLES[run["table"]], run["hparams"], run["evaluations"][-1] + 1
    x, y, sizes, movable = table["x"], table["y"], table["sizes"], table.get("movable")
    starts, shape = sizes.sum(1).cumsum(0) - sizes.sum(1), (steps, hparams["batch_size"])
    rows = [starts[env] + torch.randint(sizes[env, 0], shape) for env in run["train_envs"]]

    widths = x.shape[1], *[hparams["width"]] * hparams["depth"], run["classes"]
    weights = list(fresh_weights(widths, hparams["glorot"]))
    free = torch.ones(x.shape[1]) if movable is None else movable
    radii = hparams["eps"] * torch.rand(len(rows), 1) ** (1 / free.sum())
    deltas = radii * normalize(torch.randn(len(rows), x.shape[1]) * free)
    dat = DAT(mlp, weights, deltas, hparams, table.get("bounds"), movable)
    averaging = hparams["average"] == "ema"
    scored = [weight.clone() for weight in dat.fixed] if averaging else dat.fixed

    best, evaluations = {"validation": -1.0}, set(run["evaluations"])
    for step, batch in enumerate(torch.stack(rows, dim=1).flatten(1)):
        dat.step(x.index_select(0, batch).unflatten(0, (len(rows), -1)), y.index_select(0, batch))
        if averaging:
            torch._foreach_lerp_(scored, dat.fixed, max(1 / (1 + step), EMA_SHARE))
        if step in evaluations:
            found = accuracies(scored, table)
            validation = statistics.fmean(found[env][1] for env in run["train_envs"])
            if validation > best["validation"]:
                kept = [weight.clone() for weight in scored]
                best = {"validation": validation, "test": found[run["test_env"]][0], "kept": kept}
    return {"table": run["table"], "validation": best["validation"], "test": best["test"]}


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # as XLA does; decayed weights would slow every product
    runs = json.loads((folder / "runs.json").read_text())
    for name in {run["table"] for run in runs}:
        TABLES[name] = {key: torch.from_numpy(a) for key, a in np.load(folder / name).items()}
    runs.sort(key=lambda run: -run["hparams"]["batch_size"])  # so that the workers end together
    with multiprocessing.get_context("fork").Pool(workloads.cores()) as pool:
        results = list(pool.imap_unordered(train, runs))
    # A table is one test domain in one trial. Its best draw comes last, and stays.
    chosen = {r["table"]: r["test"] for r in sorted(results, key=lambda r: r["validation"])}
    score = 100 * statistics.fmean(chosen.values())
    print(json.dumps({"score": score, "runs": len(results), "version": torch.__version__}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
