"""What an ONNX file of sound takes: waveforms and their rate, which become log-mel features.

These nodes follow `mel.log_mel`. They cannot be traced from it, because its shapes depend on the
values. So every export compares the two, on recordings of several rates and lengths.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from datjax.data.kinds.audio import AudioPreprocessing, mel
from datjax.data.kinds.audio.decoding import READ
from datjax.inference.onnx.graph import BATCH, Graph, Tensor

WAVEFORM = Tensor("waveform", (BATCH, "samples"), np.dtype(np.float32))
RATE = Tensor("rate", (), np.dtype(np.int64))
# SciPy's `resample_poly` filters by a sinc under a Kaiser window, with so many lobes on each side.
LOBES, KAISER_BETA = 10, 5.0
BESSEL_TERMS = 12  # of the window's power series, which reach the precision of float32
TINY = np.finfo(np.float32).tiny


def declared(form: AudioPreprocessing) -> list[Tensor]:
    """List the file's inputs."""
    return [WAVEFORM, RATE]


def raw_rows(graph: Graph, form: AudioPreprocessing) -> Tensor:
    """Add the nodes that do to the inputs what `form.convert` does."""
    samples, lengths = _centred(graph)
    samples, lengths = _resampled(graph, samples, lengths, form.rate)
    power = _band_power(graph, samples, lengths, form.rate)
    features = _trimmed_decibels(graph, power, frames=form.raw_shape[0])
    return Tensor(features, (BATCH, *form.raw_shape), form.raw_dtype)


def examples(form: AudioPreprocessing) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
    """Yield batches of made-up inputs, each with the raw rows that it stands for."""
    random, seconds = np.random.default_rng(0), form.raw_shape[0] * mel.HOP
    for rate, durations in {form.rate: [1.5], 22_050: [0.4, 1.0]}.items():
        clips = [_chirp(round(share * seconds * rate), rate, random) for share in durations]
        batch = np.full((len(clips), max(map(len, clips))), np.nan, np.float32)
        for row, clip in zip(batch, clips, strict=True):
            row[: len(clip)] = clip
        inputs = {WAVEFORM.name: batch, RATE.name: np.array(rate, RATE.dtype)}
        yield inputs, form.convert([(clip, rate) for clip in clips])


def _chirp(length: int, rate: int, random: np.random.Generator) -> np.ndarray:
    """Return a rising tone in noise, which swells and fades so that its ends are trimmed."""
    progress = np.linspace(0, 1, length)
    tone = np.sin(2 * np.pi * np.cumsum(200 + 2000 * progress) / rate)
    loudness = 0.5 * np.sin(np.pi * progress) ** 4
    return (loudness * (tone + random.normal(0, 0.1, length))).astype(np.float32)


def _centred(g: Graph) -> tuple[str, str]:
    """Return the waveforms less their means, with 0 for padding, and their lengths `[row, 1]`."""
    read = g.op("Slice", WAVEFORM, [0], g.op("Mul", RATE, [READ]), [1])
    is_padding = g.op("IsNaN", read)
    lengths = g.op("ReduceSum", g.cast(g.op("Not", is_padding), np.int64), [1])
    # In float64, since a long sum of an offset would otherwise swamp a quiet recording.
    total = g.op("ReduceSum", g.cast(g.op("Where", is_padding, _real(0), read), float), [1])
    mean = g.cast(g.op("Div", total, g.cast(lengths, float)), np.float32)
    return g.op("Where", is_padding, _real(0), g.op("Sub", read, mean)), lengths


def _resampled(g: Graph, samples: str, lengths: str, rate: int) -> tuple[str, str]:
    """Return the samples at `rate`, up to a gain, and their new lengths.

    Each block of `down` samples gives `up` new ones, and all blocks have the same weights.
    """
    divisors = np.flatnonzero(rate % np.arange(1, rate + 1) == 0) + 1
    divides = g.op("Equal", g.op("Mod", RATE, divisors), _whole(0))
    common = g.op("ReduceMax", g.op("Where", divides, divisors, _whole(1)), keepdims=0)
    up, down = g.op("Div", _whole(rate), common), g.op("Div", RATE, common)

    # Times are counted at the rate up × the input's, where both old and new samples fall on steps.
    lobe = g.op("Max", up, down)
    reach = _divided_up(g, g.op("Mul", lobe, _whole(LOBES)), up)  # in old samples, to each side
    margins = g.op("Mul", reach, _whole(2))
    new_times = g.op("Unsqueeze", g.op("Mul", _count_to(g, up), down), [1])
    taps = g.op("Add", g.op("Div", new_times, up), _count_to(g, g.op("Add", margins, _whole(1))))
    distances = g.op("Sub", g.op("Mul", g.op("Sub", taps, reach), up), new_times)
    weights = _low_pass(g, g.op("Div", g.cast(distances, np.float32), g.cast(lobe, np.float32)))

    padded = _padded(g, samples, before=reach, after=g.op("Add", reach, down))
    starts = g.op("Range", _whole(0), _width(g, samples), down)
    blocks = _windows(g, padded, starts, size=g.op("Add", margins, down))
    near = g.op("Gather", blocks, taps, axis=2)  # [row, block, new sample, tap]
    filtered = g.op("ReduceSum", g.op("Mul", near, weights), [3], keepdims=0)
    resampled = g.op("Flatten", filtered, axis=1)

    new_lengths = _divided_up(g, g.op("Mul", lengths, up), down)
    is_inside = g.op("Less", _count_to(g, _width(g, resampled)), new_lengths)
    return g.op("Where", is_inside, resampled, _real(0)), new_lengths


def _low_pass(g: Graph, lobes: str) -> str:
    """Return the resampling filter, at distances from its centre that are counted in lobes."""
    angle = g.op("Mul", lobes, _real(np.pi))
    is_centre = g.op("Equal", angle, _real(0))
    safe_angle = g.op("Where", is_centre, _real(1), angle)
    sinc = g.op("Where", is_centre, _real(1), g.op("Div", g.op("Sin", angle), safe_angle))
    # The window is I₀(β √z), which is the sum of (β² z / 4)ᵏ / k!².
    z = g.op("Sub", _real(1), g.op("Div", g.op("Mul", lobes, lobes), _real(LOBES**2)))
    window: Any = _real(0)
    for k in reversed(range(BESSEL_TERMS)):
        coefficient = (KAISER_BETA**2 / 4) ** k / math.factorial(k) ** 2
        window = g.op("Add", g.op("Mul", window, z), _real(coefficient))
    return g.op("Where", g.op("Less", z, _real(0)), _real(0), g.op("Mul", sinc, window))


def _band_power(g: Graph, samples: str, lengths: str, rate: int) -> str:
    """Return the power `[row, time, band]`, which is 0 after a recording's last frame."""
    hop = mel.hop_in_samples(rate)
    starts = g.op("Range", _whole(0), g.op("Add", _width(g, samples), _whole(1)), _whole(hop))
    padded = _padded(g, samples, before=_whole(hop), after=_whole(hop))
    windows = _windows(g, padded, starts, size=_whole(2 * hop))
    # A product with the transform's matrix, since many runtimes lack the operator DFT.
    transform = mel.spectrum(np.eye(2 * hop))
    parts = g.op("MatMul", windows, _real(np.hstack([transform.real, transform.imag])))
    filters = np.tile(mel.filters(rate, 2 * hop), (2, 1))
    power = g.op("MatMul", g.op("Mul", parts, parts), _real(filters))
    is_inside = g.op("Unsqueeze", g.op("LessOrEqual", starts, lengths), [2])
    return g.op("Where", is_inside, power, _real(0))


def _trimmed_decibels(g: Graph, power: str, frames: int) -> str:
    """Return so many frames from the first loud one, with silence after the last."""
    totals = g.op("ReduceSum", power, [2])
    least = g.op("Mul", g.op("ReduceMax", totals, [1]), _real(mel.power_ratio(-mel.QUIET)))
    is_loud = g.cast(g.op("GreaterOrEqual", totals, least), np.float32)
    first = g.op("ArgMax", is_loud, axis=1)
    last = g.op("ArgMax", is_loud, axis=1, select_last_index=1)
    wanted = g.op("Add", first, _whole(np.arange(frames)[:, None]))  # [row, frame, 1]
    taken = g.op("GatherND", power, g.op("Min", wanted, last), batch_dims=1)
    kept = g.op("Where", g.op("Greater", wanted, last), _real(0), taken)
    loudest = g.op("Max", g.op("ReduceMax", power, [1, 2]), _real(TINY))
    floored = g.op("Add", g.op("Div", kept, loudest), _real(mel.power_ratio(-mel.FLOOR)))
    return g.op("Mul", g.op("Log", floored), _real(10 / math.log(10)))


def _windows(g: Graph, samples: str, starts: str, size: str | np.ndarray) -> str:
    """Return `[row, window, sample]`: so many samples from each of the starts."""
    places = g.op("Add", g.op("Unsqueeze", starts, [1]), _count_to(g, size))
    return g.op("Gather", samples, places, axis=1)


def _padded(g: Graph, samples: str, before: str | np.ndarray, after: str | np.ndarray) -> str:
    """Put zeros at both ends of each row."""
    sides = g.op("Add", g.op("Mul", before, [0, 1, 0, 0]), g.op("Mul", after, [0, 0, 0, 1]))
    return g.op("Pad", samples, sides)


def _width(g: Graph, samples: str) -> str:
    return g.op("Gather", g.op("Shape", samples), _whole(1))


def _count_to(g: Graph, end: str | np.ndarray) -> str:
    return g.op("Range", _whole(0), end, _whole(1))


def _divided_up(g: Graph, number: str, divisor: str) -> str:
    """Divide whole numbers, and round up."""
    return g.op("Div", g.op("Add", number, g.op("Sub", divisor, _whole(1))), divisor)


def _whole(value: Any) -> np.ndarray:
    return np.array(value, np.int64)


def _real(value: Any) -> np.ndarray:
    return np.array(value, np.float32)
