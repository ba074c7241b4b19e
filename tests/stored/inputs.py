"""The made-up files that the stored studies train on. Each function writes into a case's folder."""

import json
import wave
import zipfile

import numpy as np
import pandas as pd
from PIL import Image
from safetensors.numpy import save_file

from tests.image_files import directory, png, tiff
from tests.reference import families
from tests.references import reference
from tests.tables import write_xlsx

ROWS = 90
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "food", "very", "the"]
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "normalizer": {"type": "Lowercase"},
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
    "model": {
        "type": "WordLevel",
        "vocab": {word: number for number, word in enumerate(WORDS)},
        "unk_token": "[UNK]",
    },
}
GDAL_NO_DATA, PHOTOMETRIC, SAMPLE_FORMAT, ORIENTATION, RESOLUTION = 42113, 262, 339, 274, 282

PLUGIN = '''\
import jax
import jax.numpy as jnp
from flax import linen as nn

from datjax.algorithms import Algorithm, HParams, LogUniform, descend, forward, from_penalty, hparam
from datjax.objectives import risks


class SpreadParams(HParams):
    weight: float = hparam(1.0, LogUniform(-1, 2))


def spread(hp, output, y):
    return jnp.ptp(risks(output.logits, y))


def draw(task, hp, key):
    return jax.random.dirichlet(key, jnp.ones(task.num_domains))


def step(task, hp, state, batch, shares):
    def loss(params):
        output = forward(task, params, state.stats, batch)
        return shares @ risks(output.logits, batch.y), (output.stats, {})

    return descend(hp, state, loss)


class WarmParams(HParams):
    """Since format 2, every run has a setting called warmup too."""

    weight: float = hparam(1.0)
    warmup: float = hparam(3.0)


def warm(hp, output, y):
    return hp.warmup * spread(hp, output, y)


class Squashed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return jnp.tanh(nn.Dense(4)(x.reshape(len(x), -1)))


Spread = from_penalty(SpreadParams, spread)
Shares = Algorithm(HParams, step, draw=draw)
Warm = from_penalty(WarmParams, warm)
'''
PLUGIN_WITH_NEIGHBOUR = """\
from risk_gaps import widest_gap

from datjax.algorithms import HParams, from_penalty, hparam
from datjax.objectives import risks


class GapParams(HParams):
    weight: float = hparam(2.0)


Gap = from_penalty(GapParams, lambda hp, output, y: widest_gap(risks(output.logits, y)))
"""
NEIGHBOUR = "def widest_gap(risks):\n    return risks.max() - risks.min()\n"
PLUGIN_WITH_LAYERS = """\
from flax import linen as nn

from datjax.models.layers import Conv, GlobalPool


class Pooled(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return GlobalPool()(nn.relu(Conv(4, 3)(x)))
"""


def patients():
    """Three sites, with gaps. Only site a has the ward `east`, and only site c has `annex`."""
    random = np.random.default_rng(0)
    site, ill = np.repeat(list("abc"), ROWS // 3), random.random(ROWS) < 0.45
    ward = random.choice(["north", "south", ""], ROWS, p=[0.45, 0.45, 0.1]).astype(object)
    ward[:4], ward[-4:] = "east", "annex"
    dose = np.round(ill + random.normal(size=ROWS), 2)
    return pd.DataFrame(
        {
            "site": site,
            "age": np.round(50 + 9 * ill + random.normal(0, 8, ROWS)),
            "dose": np.where(random.random(ROWS) < 0.15, np.nan, dose),
            "ward": ward,
            "outcome": np.where(ill, "ill", "well"),
        }
    )


def _is_ill():
    return (patients().outcome == "ill").to_numpy()


def _write_table(folder, **columns):
    patients().assign(**columns).to_csv(folder / "table.csv", index=False)


def table(folder):
    _write_table(folder)


def many_levels_and_gaps(folder):
    """More places than each get an input, and a reading with gaps that differs by site."""
    frame = pd.concat([patients()] * 3, ignore_index=True)
    random, rows = np.random.default_rng(9), len(frame)
    reading = np.round(random.normal(size=rows) + 3 * (frame.site == "a"), 2)
    place = [f"place {number}" for number in random.integers(90, size=rows)]
    frame = frame.assign(place=place, reading=reading.where(random.random(rows) > 0.2))
    frame.to_csv(folder / "table.csv", index=False)


def crossing_groups(folder):
    """Each patient has two rows, and those numbered below 5 are at every site."""
    patient = np.arange(ROWS) // 2
    _write_table(folder, patient=np.where(patient % 15 < 5, patient % 15, patient))


def dates_and_large_numbers(folder):
    """float32 cannot tell these serial numbers apart, unless an offset is subtracted."""
    random, ill = np.random.default_rng(1), _is_ill()
    days = 1 + 2 * ill + random.integers(4, size=ROWS)
    serial = 1_700_000_000 + 150 * ill + random.integers(200, size=ROWS)
    _write_table(folder, seen=[f"2024-03-{day:02}" for day in days], serial=serial)


def first_rules_by_choice(folder):
    dates_and_large_numbers(folder)
    (folder / "study.toml").write_text('data = "table.csv"\nreading = 1\n')


def copies_and_outliers(folder):
    """Six rows of site a recur in site c, which also has the least of some large numbers."""
    random = np.random.default_rng(8)
    frame = patients().assign(serial=1_700_000_000 + random.integers(200, size=ROWS))
    frame.loc[frame.site == "c", "serial"] -= 90
    frame = pd.concat([frame, frame[4:10].assign(site="c")])
    frame.to_csv(folder / "table.csv", index=False)


def official_split(folder):
    _write_table(folder, part=np.resize(["train", "train", "train", "val", "test"], ROWS))


def quarters(folder):
    months = np.resize([2, 5, 8, 11], ROWS)
    _write_table(folder, site=[f"2023-{month:02}-15" for month in months])


def five_sites(folder):
    _write_table(folder, site=np.resize(list("abcde"), ROWS))


def quantities(folder):
    age = patients().age
    noise = np.random.default_rng(2).normal(size=ROWS)
    _write_table(folder, stay=np.round(age / 5 + noise, 1), cost=np.round(1000 + 40 * age + noise))


def names_of_recordings(folder):
    """A table of features that names the sounds they came from. Format 1 knew no sounds."""
    for name in ("first.wav", "second.wav"):
        _write_tone(folder / name, 440, 8000, 0.1, np.random.default_rng(0))
    _write_table(folder, recording=np.resize(["first.wav", "second.wav"], ROWS))


def listed_categories(folder):
    """Parquet lists a column's categories. These differ only in case, or look like a gap."""
    genotypes = np.where(_is_ill(), np.resize(["AA", "Aa"], ROWS), np.resize(["aa", "NA"], ROWS))
    patients().assign(gene=pd.Categorical(genotypes)).to_parquet(folder / "table.parquet")


def _cells(frame):
    return [list(frame), *frame.astype(object).fillna("").to_numpy().tolist()]


def workbook(folder):
    """The first sheet is hidden, and in each sheet the first three ages are one merged cell."""
    sheets = {"draft": _cells(patients()[::-1]), "final": _cells(patients())}
    for rows in sheets.values():
        rows[2][1] = rows[3][1] = ""
    with zipfile.ZipFile(path := write_xlsx(folder / "table.xlsx", **sheets)) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    merged = '<mergeCells><mergeCell ref="B2:B4"/></mergeCells></worksheet>'
    with zipfile.ZipFile(path, "w") as book:
        for name, content in parts.items():
            content = content.replace('name="draft"', 'name="draft" state="hidden"')
            book.writestr(name, content.replace("</worksheet>", merged))


def spreadsheet_with_errors(folder):
    """An OpenDocument file, in which some wards are a formula's error."""

    def cell(value):
        kind = f'office:value-type="float" office:value="{value}"'
        if isinstance(value, str):
            kind = 'office:value-type="string"'
        if value == "#N/A" or value == "#REF!":
            kind += ' office:string-value="" calcext:value-type="error"'
        filled = f"<table:table-cell {kind}><text:p>{value}</text:p></table:table-cell>"
        return "<table:table-cell/>" if value == "" else filled

    rows = _cells(patients().replace({"ward": {"south": "#REF!"}}))
    body = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    spaces = [
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    ]
    spaces += [
        'xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"'
    ]
    with zipfile.ZipFile(folder / "table.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<m/>")
        book.writestr(
            "content.xml",
            f'<office:document-content {" ".join(spaces)}><table:table table:name="a">{body}'
            "</table:table></office:document-content>",
        )


def plugin(folder):
    table(folder)
    (folder / "plugin.py").write_text(PLUGIN)


def plugin_with_neighbour(folder):
    table(folder)
    (folder / "plugin.py").write_text(PLUGIN_WITH_NEIGHBOUR)
    (folder / "risk_gaps.py").write_text(NEIGHBOUR)


def search(folder):
    table(folder)
    (folder / "study.toml").write_text(
        'data = "table.csv"\nalgorithm = ["signed"]\ndefault = { lr = 0.03, batch_size = 8 }\n'
        "search = { lr = { log10 = [-2, -1] }, batch_size = { log2 = [2, 4] } }\n"
        'variant.signed = { algorithm = "dat", set.norm = "linf", grid.eps = [0.05, 0.2] }\n'
    )


def arrays(folder):
    """Signals of [row, time, channel] in float64, whose last channel needs an offset."""
    y = _is_ill().astype(int)
    x = np.round(y[:, None, None] + np.random.default_rng(3).normal(size=(ROWS, 8, 2)), 1)
    x[..., 1] = 1e9 + 50 * x[..., 1]
    np.savez(folder / "arrays.npz", x=x, y=y, domains=np.repeat([0, 1, 2], ROWS // 3))


def _pictures(count, side):
    """Noisy colour images from 0 to 1. Those with an odd number are brighter at the top."""
    pictures = np.random.default_rng(4).integers(4, size=(count, side, side, 3)) / 6
    pictures[1::2, : side // 2] += 0.4
    return pictures


def image_arrays(folder):
    x, y = np.uint8(255 * _pictures(36, 8)), np.resize([3, 7], 36)
    np.savez(folder / "arrays.npz", x=x, y=y, domains=np.repeat(list("abc"), 12))


def images(folder):
    for number, picture in enumerate(np.uint8(255 * _pictures(36, 10))):
        path = (
            folder / "photos" / "abc"[number // 12] / ["cat", "dog"][number % 2] / f"{number}.png"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path)


def images_and_plugin(folder):
    images(folder)
    (folder / "plugin.py").write_text(PLUGIN_WITH_LAYERS)


def odd_images(folder):
    """A folder with all that the two releases read in different ways, apart from deep pixels."""
    images(folder)
    photos, picture = folder / "photos", Image.fromarray(np.uint8(255 * _pictures(1, 16)[0]))
    (photos / "b/dog").rename(photos / "b/Dog")  # format 1 has a third class
    picture.save(photos / "a/cat/rare.tga")  # a format that it passed over
    picture.save(photos / "a/cat/misnamed.png", "TGA")  # and two files that it skipped as corrupt
    exif = b"Exif\0\0II*\0\x08\0\0\0" + directory({ORIENTATION: [6], RESOLUTION: "high"}, "<", 8)
    picture.save(photos / "a/dog/odd.jpg", exif=exif)
    signed = np.asarray(picture)[..., 0].astype(np.int8)  # which it took to be unsigned
    (photos / "a/dog/signed.tif").write_bytes(tiff(signed))


def deep_images(folder):
    """A manifest of 16-bit files: grey, coloured, inverted, and with a value for no data."""
    names = []
    for number, colours in enumerate(np.uint16(1000 + 3000 * _pictures(36, 16))):
        grey = colours[..., 0]
        holed = np.where(np.eye(16), 9999, grey).astype(np.uint16)
        suffix, content = [
            ("png", png(grey)),
            ("png", png(colours)),
            ("tif", tiff(grey, {PHOTOMETRIC: [0]})),
            ("tif", tiff(holed, {GDAL_NO_DATA: "9999"})),
        ][number // 2 % 4]
        names.append(f"scans/{number}.{suffix}")
        (folder / "scans").mkdir(exist_ok=True)
        (folder / names[-1]).write_bytes(content)
    labels = {"site": np.repeat(list("abc"), 12), "outcome": np.resize(["well", "ill"], 36)}
    pd.DataFrame({"file": names, **labels}).to_csv(folder / "table.csv", index=False)


def deep_images_with_a_bright_site(folder):
    """Site c alone has the brightest pixels."""
    for number, colours in enumerate(_pictures(36, 16)):
        site = "abc"[number // 12]
        path = folder / "photos" / site / ["cat", "dog"][number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(np.uint16(1000 + (9000 if site == "c" else 3000) * colours[..., 0])))


def _resnet18_shapes():
    convolutions = {"conv1": (64, 3, 7, 7)}
    for stage, (narrow, wide) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        convolutions[f"layer{stage}.0.conv1"] = wide, narrow, 3, 3
        for name in ("0.conv2", "1.conv1", "1.conv2"):
            convolutions[f"layer{stage}.{name}"] = wide, wide, 3, 3
        if narrow != wide:
            convolutions[f"layer{stage}.0.downsample.0"] = wide, narrow, 1, 1
    return convolutions


def images_and_resnet(folder):
    """Format 1 could freeze no smaller network. Its weights repeat, so that they compress."""
    images(folder)
    pattern, tensors = np.random.default_rng(5).integers(-3, 4, size=211), {}
    for name, shape in _resnet18_shapes().items():
        scale = 2 * np.sqrt(np.prod(shape[1:]))
        tensors[f"{name}.weight"] = np.resize(np.float32(pattern / scale), shape)
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        for leaf, value in {"weight": 1, "bias": 0.1, "running_mean": 0, "running_var": 1}.items():
            tensors[f"{norm}.{leaf}"] = np.full(shape[0], value, np.float32)
    (folder / "backbone").mkdir()
    save_file(tensors, folder / "backbone/model.safetensors")


def _write_backbone(folder, name):
    described = reference("families.json")[name]
    (folder / "backbone").mkdir()
    (folder / "backbone/config.json").write_text(json.dumps(described["config"]))
    save_file(families.weights(described["shapes"]), folder / "backbone/model.safetensors")


def images_and_transformer(folder):
    images(folder)
    _write_backbone(folder, "ViTForImageClassification")
    pixels = {"size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (folder / "backbone/preprocessor_config.json").write_text(json.dumps(pixels))


def texts_and_encoder(folder):
    random = np.random.default_rng(6)
    verdicts = np.where(_is_ill() ^ (random.random(ROWS) < 0.1), "bad", "Good")
    fillers = (random.choice([*WORDS[6:], "unheard"], random.integers(1, 5)) for _ in verdicts)
    _write_table(folder, note=list(map("{} {}".format, verdicts, map(" ".join, fillers))))
    _write_backbone(folder, "BertForMaskedLM")
    (folder / "backbone/tokenizer.json").write_text(json.dumps(TOKENIZER))


def _write_tone(path, pitch, rate, seconds, random):
    times = np.arange(int(rate * seconds)) / rate
    samples = 128 + 60 * np.sin(2 * np.pi * pitch * times) + random.integers(3, size=len(times))
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 1, rate, 0, "NONE", ""))
        file.writeframes(np.uint8(samples).tobytes())


def sounds(folder):
    """Tones of several lengths. One speaker's have another rate, and so are resampled."""
    random = np.random.default_rng(7)
    for speaker, rate in {"a": 8000, "b": 11025, "c": 8000}.items():
        for word, pitch in {"low": 500, "high": 900}.items():
            for take in range(5):
                path = folder / "sounds" / speaker / word / f"{take}.wav"
                _write_tone(path, pitch + random.integers(300), rate, 0.15 + take / 50, random)


def sounds_with_a_slow_site(folder):
    """Speaker c alone has a low rate, and long recordings."""
    random = np.random.default_rng(9)
    for speaker, rate, seconds in [("a", 16000, 0.1), ("b", 16000, 0.1), ("c", 8000, 0.23)]:
        for word, pitch in {"low": 500, "high": 900}.items():
            for take in range(5):
                path = folder / "sounds" / speaker / word / f"{take}.wav"
                _write_tone(path, pitch + random.integers(300), rate, seconds, random)


def nothing(folder):
    """The case's data come with datjax, or from an earlier format's archive."""
