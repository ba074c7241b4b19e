"""What an ONNX file of sound takes: waveforms and their rate, which become log-mel features.

These nodes follow `LogMel`. They cannot be traced from it, because its shapes depend on the
values. So every export compares the two, on recordings of several rates and lengths.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from datjax.data.kinds.audio import AudioPreprocessing, mel
from datjax.data.kinds.audio.mel import LogMel
from datjax.errors import UserError
from datjax.inference.onnx.graph import BATCH, Graph, Tensor
from datjax.support.former_rules import Former

WAVEFORM = Tensor("waveform", (BATCH, "samples", "channels"), np.dtype(np.float32))
RATE = Tensor("rate", (), np.dtype(np.int64))
# SciPy's `resample_poly` filters by a sinc under a Kaiser window, with so many lobes on each side.
LOBES, KAISER_BETA = 10, 5.0
CHECKED_SECONDS = 5  # of a made-up recording at most, since resampling takes much memory
BESSEL_TERMS = 12  # of the window's power series, which reach the precision of float32


def declared(form: AudioPreprocessing) -> list[Tensor]:
    """List the file's inputs."""
    if Former.TRIMMED_SOUND in form.former_rules:
        raise UserError(
            "This model reads sound as an earlier release did, which ONNX files cannot. Train it "
            "again, or export it for JAX, with a name such as --out model.jaxexport."
        )
    return [WAVEFORM, RATE]


def raw_rows(graph: Graph, form: AudioPreprocessing) -> Tensor:
    """Add the nodes that do to the inputs what `form.convert` does."""
    samples, lengths = _centred(graph)
    samples, lengths = _resampled(graph, samples, lengths, form.rate)
    power, last = _band_power(graph, samples, lengths, form.mel)
    features = _row(graph, power, _loudness(graph, power, last), frames=form.raw_shape[0])
    return Tensor(features, (BATCH, *form.raw_shape), form.raw_dtype)


def examples(form: AudioPreprocessing) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
    """Yield batches of made-up inputs, each with the raw rows that it stands for."""
    random, seconds = np.random.default_rng(0), min(form.raw_shape[0] * mel.HOP, CHECKED_SECONDS)
    for rate, channels, durations in [(form.rate, 1, [1.5]), (22_050, 2, [0.4, 1.0])]:
        lengths = [round(share * seconds * rate) for share in durations]
        batch = np.full((len(lengths), max(lengths), channels), np.nan, np.float32)
        for row, length in zip(batch, lengths, strict=True):
            row[:length] = np.column_stack([_chirp(length, rate, random) for _ in range(channels)])
        pairs = [(row[:length], rate) for row, length in zip(batch, lengths, strict=True)]
        inputs = {WAVEFORM.name: batch, RATE.name: np.array(rate, RATE.dtype)}
        yield inputs, form.convert(pairs, warn=lambda note: None)


def _chirp(length: int, rate: int, random: np.random.Generator) -> np.ndarray:
    """Return a rising tone in noise, which swells and fades so that one stretch is loudest."""
    progress = np.linspace(0, 1, length)
    tone = np.sin(2 * np.pi * np.cumsum(200 + 2000 * progress) / rate)
    loudness = 0.5 * np.sin(np.pi * progress) ** 4
    return (loudness * (tone + random.normal(0, 0.1, length))).astype(np.float32)


def _centred(g: Graph) -> tuple[str, str]:
    """Return a row for each channel, less its mean and with 0 for padding, and their lengths."""
    read = g.op("Slice", WAVEFORM, [0], g.op("Mul", RATE, [mel.LONGEST]), [1])
    read = g.op("Flatten", g.op("Transpose", read, perm=[0, 2, 1]), axis=2)
    is_padding = g.op("IsNaN", read)
    lengths = g.op("ReduceSum", g.cast(g.op("Not", is_padding), np.int64), [1])
    # In float64, since a long sum of an offset would otherwise swamp a quiet recording.
    total = g.op("ReduceSum", g.cast(g.op("Where", is_padding, _real(0), read), float), [1])
    mean = g.cast(g.op("Div", total, g.cast(lengths, float)), np.float32)
    return g.op("Where", is_padding, _real(0), g.op("Sub", read, mean)), lengths


def _resampled(g: Graph, samples: str, lengths: str, rate: int) -> tuple[str, str]:
    """Return the samples at `rate`, and their new lengths.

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
    gain = g.op("Div", g.op("ReduceSum", g.cast(weights, float)), g.cast(up, float))
    weights = g.op("Div", weights, g.cast(gain, np.float32))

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


def _band_power(g: Graph, samples: str, lengths: str, form: LogMel) -> tuple[str, str]:
    """Return the channels' mean power `[row, time, band]`, and each row's last frame.

    The power is 0 after that frame.
    """
    hop = _whole(form.hop)
    starts = g.op("Range", _whole(0), g.op("Add", _width(g, samples), _whole(1)), hop)
    windows = _windows(g, _padded(g, samples, before=hop, after=hop), starts, size=_whole(2 * hop))
    # In float64, since onnxruntime's transform would otherwise blur the quiet bands.
    windows = g.cast(windows, float)
    means = g.op("MatMul", windows, form.window[:, None] / form.window.sum())
    tapered = g.op("Mul", g.op("Sub", windows, means), form.window)
    signals = g.op("Unsqueeze", tapered, [3])
    parts = g.op("DFT", signals, _whole(form.transform_size), _whole(2), onesided=1)
    squares = g.op("ReduceSumSquare", g.cast(parts, np.float32), [3], keepdims=0)
    power = g.op("MatMul", squares, _real(form.filters))
    is_inside = g.op("Unsqueeze", g.op("LessOrEqual", starts, lengths), [2])
    last = g.op("Div", g.cast(_mean_of_channels(g, g.cast(lengths, float)), np.int64), hop)
    return _mean_of_channels(g, g.op("Where", is_inside, power, _real(0))), last


def _mean_of_channels(g: Graph, by_channel: str) -> str:
    """Average an array whose first axis has each channel of each recording."""
    recordings_and_channels = g.op("Gather", g.op("Shape", WAVEFORM), [0, 2])
    shape = g.op("Concat", recordings_and_channels, g.op("Shape", by_channel, start=1), axis=0)
    return g.op("ReduceMean", g.op("Reshape", by_channel, shape), [1], keepdims=0)


def _loudness(g: Graph, power: str, last: str) -> str:
    """Return the power `[row, 1, 1]` that each recording sustains."""
    totals = g.op("ReduceSum", power, [2], keepdims=0)
    enough = _padded(g, totals, before=_whole(0), after=_whole(mel.SUSTAINED))
    loudest = g.op("TopK", enough, [mel.SUSTAINED], outputs=2)
    middle = g.op("Div", g.op("Add", last, _whole(1)), _whole(2))
    place = g.op("Min", middle, _whole(mel.SUSTAINED - 1))
    least = g.op("Mul", g.op("ReduceMax", totals, [1]), _real(mel.power_ratio(-mel.BURST)))
    sustained = g.op("GatherElements", loudest, place, axis=1)
    return g.op("Unsqueeze", g.op("Max", sustained, least, _real(mel.TINY)), [2])


def _row(g: Graph, power: str, loudness: str, frames: int) -> str:
    """Return the loudest stretch of so many frames in decibels, with the loudness beside it."""
    floor = _real(mel.power_ratio(-LogMel.FLOOR))
    padded = g.op("Pad", power, [0, 0, 0, 0, frames, 0])
    bands = g.op("Add", g.op("Div", padded, loudness), floor)
    amplitudes = g.cast(g.op("ReduceSum", g.op("Sqrt", bands), [2]), float)
    running = g.op("CumSum", amplitudes, _whole(1), exclusive=1)
    ends = g.op("Slice", running, [frames], [np.iinfo(np.int64).max], [1])
    stretches = g.op("Sub", ends, g.op("Slice", running, [0], [-frames], [1]))
    least = g.op("Mul", g.op("ReduceMax", stretches, [1]), np.array(mel.ALMOST))
    start = g.op("ArgMax", g.cast(g.op("GreaterOrEqual", stretches, least), np.float32), axis=1)
    wanted = g.op("Add", start, _whole(np.arange(frames)[:, None]))  # [row, frame, 1]
    taken = g.op("GatherND", bands, wanted, batch_dims=1)
    columns = g.op("Concat", taken, g.op("Tile", loudness, [1, frames, 1]), axis=2)
    return g.op("Mul", g.op("Log", columns), _real(10 / math.log(10)))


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
