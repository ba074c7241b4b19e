"""Two PyTorch baselines: an eager loop with data loaders, as DomainBed works, and a tuned step."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch_parts
import workloads
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, RandomSampler, random_split
from workloads import Size

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
LOADERS = min(8, os.cpu_count() or 1)  # processes for each loader; DomainBed has 8
EVALUATION_BATCH = 64
EPS, ALPHA = 1.0, 0.1


def norms(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=(1, 2, 3), keepdim=True).clamp_min(1e-12)


def ascended(delta: Tensor, gradient: Tensor) -> Tensor:
    delta = delta + ALPHA * gradient / norms(gradient)
    return delta * (EPS / norms(delta)).clamp_max(1)


class Learner:
    """One algorithm's step, on the batches of all training domains laid end to end."""

    def __init__(self, size: Size, model: str, algorithm: str, tuned: bool) -> None:
        self.algorithm, self.pgd_steps = algorithm, size["pgd_steps"]
        self.domains = workloads.DOMAINS[model] - 1
        self.halved, self.deltas = tuned and ON_GPU, None
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.network: nn.Module = torch_parts.network(model).to(DEVICE, memory_format=self.layout)
        # Views of the weights without gradients, so that an ascent computes none for them.
        self.fixed = {name: value.detach() for name, value in self.network.named_parameters()}
        options = {"fused": True, "capturable": ON_GPU} if tuned else {}
        self.adam = torch.optim.Adam(self.network.parameters(), workloads.RATES[model], **options)
        wrap = torch.compile if tuned and size["compile"] else lambda function: function
        self.loss, self.attacked, self.ascended = map(wrap, (self._loss, self._attacked, ascended))

    def _loss(self, x: Tensor, y: Tensor) -> Tensor:
        logits = self.network(x).float()
        risk = cross_entropy(logits, y)
        if self.algorithm != "irm":
            return risk
        slopes = (logits.softmax(1) * logits).sum(1) - logits.gather(1, y[:, None])[:, 0]
        return risk + slopes.view(self.domains, -1).mean(1).square().mean()

    def _attacked(self, x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(torch.func.functional_call(self.network, self.fixed, x).float(), y)

    def _autocast(self) -> Any:
        return torch.autocast(DEVICE.type, torch.bfloat16, self.halved, cache_enabled=False)

    def _gradient(self, x: Tensor, y: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        with self._autocast():
            loss = self.attacked(x, y)
        return torch.autograd.grad(loss, x)[0]

    def _perturbed(self, x: Tensor, y: Tensor) -> Tensor:
        if self.algorithm == "at":
            delta = torch.zeros_like(x)
            for _ in range(self.pgd_steps):
                delta = self.ascended(delta, self._gradient(x + delta, y))
            return x + delta
        if self.algorithm != "dat":
            return x
        if self.deltas is None:
            self.deltas = torch.zeros_like(x[: self.domains])

        def shifted() -> Tensor:
            moved = x.unflatten(0, (self.domains, -1)) + self.deltas[:, None]
            return moved.flatten(0, 1).contiguous(memory_format=self.layout)

        gradient = self._gradient(shifted(), y).unflatten(0, (self.domains, -1)).sum(1)
        self.deltas.copy_(self.ascended(self.deltas, gradient))
        return shifted()

    def step(self, x: Tensor, y: Tensor) -> Tensor:
        x = self._perturbed(x, y)
        self.adam.zero_grad()
        with self._autocast():
            loss = self.loss(x, y)
        loss.backward()
        self.adam.step()
        return loss.detach()


def split_domains(folder: Path, size: Size, model: str) -> list[Sequence[Dataset]]:
    shares = 1 - workloads.HOLDOUT, workloads.HOLDOUT
    return [random_split(domain, shares) for domain in torch_parts.domains(folder, size, model)]


def batches(splits: Sequence[Sequence[Dataset]], batch: int) -> Iterator[tuple[Tensor, ...]]:
    def endless(data: Dataset) -> DataLoader:
        sampler = RandomSampler(data, replacement=True, num_samples=2**40)
        return DataLoader(data, batch, sampler=sampler, num_workers=LOADERS)

    for parts in zip(*(endless(inside) for inside, _ in splits[1:]), strict=True):
        yield tuple(torch.cat([t.to(DEVICE) for t in kind]) for kind in zip(*parts, strict=True))


def clock() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(step: Callable[[], object], size: Size) -> dict[str, Any]:
    # Loaders have two batches in hand for each process, which must not count as quick steps.
    for _ in range(2 * LOADERS):
        step()
    times = []
    for _ in range(1 + size["windows"]):
        began = clock()
        for _ in range(size["window"]):
            step()
        times.append((clock() - began) / size["window"])
    peak = torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else workloads.host_gigabytes()
    return {
        "seconds": statistics.median(times[1:]),
        "gigabytes": peak,
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
        "version": f"PyTorch {torch.__version__}",
    }


def eager_step(folder: Path, size: Size, model: str, algorithm: str) -> dict[str, Any]:
    learner = Learner(size, model, algorithm, tuned=False)
    stream = batches(split_domains(folder, size, model), size[model]["batch"])
    return timed(lambda: learner.step(*next(stream)).item(), size)


def tuned_step(folder: Path, size: Size, model: str, algorithm: str) -> dict[str, Any]:
    """On one batch that stays on the device: there is no sampling and no augmentation."""
    torch.backends.cudnn.benchmark = True
    learner = Learner(size, model, algorithm, tuned=True)
    x, y = next(batches(split_domains(folder, size, model), size[model]["batch"]))
    x = x.contiguous(memory_format=torch.channels_last)
    if not ON_GPU:
        return timed(lambda: learner.step(x, y), size)
    # Compiling and tuning must be over before the capture, and happen on another stream.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(5):
            learner.step(x, y)
    torch.cuda.synchronize()
    learner.adam.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        learner.step(x, y)
    return timed(graph.replay, size)


def eager_run(folder: Path, size: Size, model: str) -> dict[str, Any]:
    """ERM, which scores both splits of every domain at the same steps as datjax does."""
    own, splits = size[model], split_domains(folder, size, model)
    learner, began = Learner(size, model, "erm", tuned=False), clock()
    loaders = [
        DataLoader(part, EVALUATION_BATCH, num_workers=LOADERS, persistent_workers=True)
        for split in splits
        for part in split
    ]

    @torch.no_grad()
    def correct(x: Tensor, y: Tensor) -> int:
        return (learner.network(x.to(DEVICE)).argmax(1) == y.to(DEVICE)).sum().item()

    for number, batch in zip(range(own["steps"]), batches(splits, own["batch"]), strict=False):
        learner.step(*batch).item()
        if number % own["eval_every"] == 0 or number == own["steps"] - 1:
            right = sum(correct(*part) for loader in loaders for part in loader)
    return {"seconds": clock() - began, "accuracy": right / own["examples"]}


if __name__ == "__main__":
    workloads.answer({"eager": eager_step, "tuned": tuned_step, "run": eager_run})
