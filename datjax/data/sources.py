"""What can be named as data: a benchmark, or a user's own folder, file or TFDS data set."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from datjax.data.benchmarks import digits, mnist, nico, terra
from datjax.data.benchmarks.folder_sets import FolderSet
from datjax.data.domains import DomainData
from datjax.data.in_memory import open_memory, original_labels
from datjax.data.kinds import images
from datjax.data.kinds.base import InputKind
from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.own_data import Opened, open_data
from datjax.data.tabular.domain_columns import TEST, VAL
from datjax.data.tabular.quantities import Doubt, doubt_about
from datjax.data.tabular.sheets import uncompressed
from datjax.errors import UserError
from datjax.support.files import user_path
from datjax.support.names import choose, normalise_name

Shift = Literal["correlation", "diversity"]
OWN = "a folder of images or sounds, a table, a manifest or an .npz file"
IN_MEMORY = "<memory>"  # the location of data that no other process can find
UNNAMED = "data"  # what those are called


@dataclass(frozen=True)
class Source:
    """What is known of a data set without reading it, and how to read it."""

    name: str
    record_name: str  # in records and run seeds: DomainBed's spelling
    summary: str
    domains: tuple[str, ...]
    num_classes: int
    load: Callable[[DataOptions, int], DomainData]  # of the options and the trial's seed
    validation_domain: str | None = None
    test_domains: tuple[str, ...] | None = None  # where the benchmark fixes them
    ceiling: float | None = None  # the accuracy that the stable feature allows
    shift: Shift | None = None
    counts: tuple[int, ...] | None = None  # of examples in each domain, as published or listed
    download: Callable[[Path], Path] | None = None  # from the data folder to the set's own
    kind: InputKind = images.KIND
    settings: tuple[str, ...] = ()  # those of `DataSettings` that apply, beyond its kind's
    by_trial: bool = False  # whether each trial generates other examples
    origin: str | None = None  # of a user's own data: an absolute path, tfds:NAME or IN_MEMORY
    of_arrays: bool = False  # whose images keep their size, unless `resize_arrays` is set
    has_groups: bool = False
    has_random_folds: bool = False  # in the place of domains, of which the data name none
    regression: bool = False
    num_targets: int = 0  # of a regression
    doubt: Doubt | None = None  # that its labels are classes
    # From the classes' names to the values that they stand for, where the data have such
    labels: Callable[[tuple[str, ...]], list[Any]] | None = None

    @property
    def benchmark(self) -> bool:
        return self.origin is None

    @property
    def in_memory(self) -> bool:
        return self.origin == IN_MEMORY

    @property
    def location(self) -> str:
        """What finds this source again, from any directory."""
        return self.origin or self.name


def _published(
    files: FolderSet,
    record_name: str,
    summary: str,
    shift: Shift | None = None,
    test_domains: tuple[str, ...] | None = None,
) -> Source:
    """Return the source of a benchmark that is published as folders of images."""
    return Source(
        name=files.name,
        record_name=record_name,
        summary=summary,
        domains=files.domains,
        num_classes=files.num_classes,
        load=files.load,
        test_domains=test_domains,
        shift=shift,
        counts=files.counts,
        download=files.download,
    )


_SOURCES = (
    Source(
        name="tinted-digits",
        record_name="TintedDigits",
        summary="8×8 digits whose faint tint misleads; needs no download",
        domains=tuple(digits.TINTED),
        num_classes=2,
        load=digits.tinted_digits,
        settings=("tint", "grey"),
        kind=images.DIGITS,
        by_trial=True,
        validation_domain="50%",
        test_domains=("-90%",),
        ceiling=1 - digits.LABEL_NOISE,
        shift="correlation",
        counts=(9000, 8980, 8980, 8980),
    ),
    Source(
        name="cmnist",
        record_name="ColoredMNIST",
        summary="ColoredMNIST as in DomainBed: digits whose colour misleads",
        domains=tuple(digits.COLOURED),
        num_classes=2,
        load=digits.coloured_mnist,
        settings=("grey",),
        kind=images.DIGITS,
        by_trial=True,
        ceiling=1 - digits.LABEL_NOISE,
        shift="correlation",
        counts=(23334, 23333, 23333),
        download=mnist.download,
    ),
    Source(
        name="cmnist-irm",
        record_name="ColoredMNIST_IRM",
        summary="ColoredMNIST as in the IRM paper: 14×14, with one test domain",
        domains=tuple(digits.COLOURED),
        num_classes=2,
        load=digits.coloured_mnist_irm,
        settings=("grey",),
        kind=images.DIGITS,
        by_trial=True,
        test_domains=("-90%",),
        ceiling=1 - digits.LABEL_NOISE,
        shift="correlation",
        counts=(25000, 25000, 10000),
        download=mnist.download,
    ),
    Source(
        name="rotated-mnist",
        record_name="RotatedMNIST",
        summary="MNIST turned by 0° to 75°",
        domains=tuple(digits.ROTATED),
        num_classes=10,
        load=digits.rotated_mnist,
        kind=images.DIGITS,
        by_trial=True,
        counts=(11667, 11667, 11667, 11667, 11666, 11666),
        download=mnist.download,
    ),
    _published(
        FolderSet(
            name="pacs",
            folder="PACS",
            domains=("art_painting", "cartoon", "photo", "sketch"),
            classes=("dog", "elephant", "giraffe", "guitar", "horse", "house", "person"),
            counts=(2048, 2344, 1670, 3929),
        ),
        record_name="PACS",
        summary="Paintings, cartoons, photos and sketches",
        shift="diversity",
    ),
    _published(
        FolderSet(
            name="terra",
            folder="terra_incognita",
            domains=terra.DOMAINS,
            classes=terra.CLASSES,
            counts=(4879, 9767, 4020, 6122),
            other_total=terra.LATER_TOTAL,
            arrange=terra.cut,
        ),
        record_name="TerraIncognita",
        summary="Wild animals at four camera traps",
        shift="diversity",
    ),
    Source(
        name="nico",
        record_name="NICO_Mixed",
        summary="Animals and vehicles on misleading backgrounds; downloaded by hand",
        domains=nico.DOMAINS,
        num_classes=len(nico.CLASSES),
        load=nico.load,
        validation_domain="val",
        test_domains=("test",),
        shift="correlation",
        counts=nico.COUNTS,
        download=nico.locate,
    ),
    _published(
        FolderSet(
            name="imagenet9",
            folder="bg_challenge",
            domains=("mixed_same", "mixed_rand"),
            classes=(
                *("00_dog", "01_bird", "02_wheeled vehicle", "03_reptile", "04_carnivore"),
                *("05_insect", "06_musical instrument", "07_primate", "08_fish"),
            ),
            counts=(4050, 4050),
            below="val",
        ),
        record_name="ImageNet9",
        summary="Objects on backgrounds of their own class, then of a random one",
        test_domains=("mixed_rand",),
    ),
    _published(
        FolderSet(
            name="vlcs",
            folder="VLCS",
            domains=("Caltech101", "LabelMe", "SUN09", "VOC2007"),
            classes=("bird", "car", "chair", "dog", "person"),
            counts=(1415, 2656, 3282, 3376),
        ),
        record_name="VLCS",
        summary="Photos from four older data sets",
    ),
    _published(
        FolderSet(
            name="office-home",
            folder="office_home",
            domains=("Art", "Clipart", "Product", "Real World"),
            classes=65,
            counts=(2427, 4365, 4439, 4357),
        ),
        record_name="OfficeHome",
        summary="Everyday objects as art, clip art, product shots and photos",
        shift="diversity",
    ),
    _published(
        FolderSet(
            name="domainnet",
            folder="domain_net",
            domains=("clipart", "infograph", "painting", "quickdraw", "real", "sketch"),
            classes=345,
            counts=None,
            notes=(
                "DomainBed reports 586,575 images of DomainNet, and deletes 9,431 duplicates from "
                "its copy. datjax deletes none.",
            ),
        ),
        record_name="DomainNet",
        summary="Objects in six styles; about 600,000 images",
        shift="diversity",
    ),
)
BENCHMARKS: dict[str, Source] = {source.name: source for source in _SOURCES}


def find_source(name_or_path: str, options: DataOptions = DEFAULTS) -> Source:
    """Return the benchmark of this name, or else open the user's data at this path."""
    name, location = locate(name_or_path)
    if location is None:
        return BENCHMARKS[name]
    return _own_source(name, location, options, partial(open_data, location))


def locate(name_or_path: str) -> tuple[str, str | None]:
    """Return the data's name, and their location unless they are a benchmark. Nothing is opened.

    A benchmark's name wins over a folder of that name: write `./pacs` for the folder.
    """
    wanted = normalise_name(name_or_path)
    for source in BENCHMARKS.values():
        if wanted in (normalise_name(source.name), normalise_name(source.record_name)):
            return source.name, None
    if name_or_path == IN_MEMORY:
        raise UserError("These data were given in Python, and were not stored. Pass them again.")
    if name_or_path.lower().startswith("tfds:"):
        name = name_or_path[len("tfds:") :]
        return re.sub(r"[/:]", "-", name), f"tfds:{name}"
    path = user_path(name_or_path)
    if name_or_path and path.is_dir():
        return path.resolve().name, str(path.resolve())
    if path.is_file():
        # A link keeps its own name, and a manifest's images lie beside the link.
        return uncompressed(path).stem, str(path.parent.resolve() / path.name)
    if "/" in name_or_path or os.sep in name_or_path or path.suffix:
        raise UserError(
            f"There is no folder or file {path}. Name {OWN}, or one of: {', '.join(BENCHMARKS)}."
        )
    try:
        return choose(name_or_path, BENCHMARKS, "data set"), None
    except UserError as error:
        raise UserError(f"{error} Or give the path of {OWN}.") from None


def memory_source(data: Any, options: DataOptions = DEFAULTS) -> Source:
    """Open a frame whose columns `options` names, or (x, y, domains) with or without groups."""
    source = _own_source(UNNAMED, IN_MEMORY, options, partial(open_memory, data))
    if source.regression:
        return source
    return replace(source, labels=cache(partial(original_labels, data=data, options=options)))


def _own_source(
    name: str, location: str, options: DataOptions, open_with: Callable[[DataOptions], Opened]
) -> Source:
    """Open a user's data as a source, which opens them again only to load with other options."""
    opened = open_with(options)

    def load(run_options: DataOptions, trial: int) -> DomainData:
        return (opened if run_options == options else open_with(run_options)).load()

    is_settled = options.task or os.path.isdir(location)  # noqa: PTH112
    noun = f"{opened.kind.medium.noun}s" if opened.kind.medium else "rows"
    return Source(
        name=name,
        record_name=name,
        summary=f"{sum(opened.counts):,} {noun} in {location}",
        domains=opened.domains,
        num_classes=len(opened.classes),
        load=load,
        counts=opened.counts,
        kind=opened.kind,
        origin=location,
        settings=opened.settings,
        of_arrays=opened.of_arrays,
        has_groups=opened.has_groups,
        has_random_folds=opened.has_random_folds,
        regression=options.is_regression,
        num_targets=len(opened.targets),
        validation_domain=VAL if options.split and VAL in opened.domains else None,
        test_domains=(TEST,) if options.split else None,
        doubt=None if is_settled else doubt_about(opened.classes, sum(opened.counts), name),
    )
