"""Images or recordings filed as domain/class/file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from datjax.data.audio import decoding as sounds
from datjax.data.audio import mel
from datjax.data.domains import IMAGENET, MAX_CLASSES, DomainData, absence_notes, fingerprint
from datjax.data.options import DataOptions
from datjax.data.tabular.quantities import Measured
from datjax.errors import UserError, plain
from datjax.phrases import counted, some

STRAYS = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir"})  # and all hidden names
LAYOUT = (
    "Images or sounds must be filed as FOLDER/domain/class/file, as in FOLDER/sketch/dog/1.png."
)


class Medium(NamedTuple):
    """A kind of file of which each is one example."""

    kind: Literal["images", "audio"]
    noun: str
    extensions: frozenset[str]

    def has(self, path: Path) -> bool:
        return path.suffix.lower() in self.extensions


def _dotted(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


IMAGES = Medium("images", "image", _dotted("bmp gif jfif jpeg jpg pgm png ppm tif tiff webp"))
SOUNDS = Medium("audio", "recording", _dotted("aif aiff au caf flac mp3 oga ogg opus w64 wav wave"))


def medium_of(paths: Sequence[Path]) -> Medium:
    return max(IMAGES, SOUNDS, key=lambda medium: sum(map(medium.has, paths)))


class Example(NamedTuple):
    path: Path
    domain: str
    label: str


@dataclass(frozen=True)
class Listing:
    """Labelled files, not yet opened."""

    origin: Path  # the folder or file that lists them
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    examples: Sequence[Example]
    notes: tuple[str, ...] = ()
    measured: Measured | None = None  # each example's targets, in place of classes
    medium: Medium = IMAGES


def load_listing(
    listing: Listing, options: DataOptions, *, accept_truncated: bool = False
) -> DomainData:
    domains, classes, noun = listing.domains, listing.classes, listing.medium.noun
    if not listing.measured:
        check_classes(listing)
    paths = [example.path for example in listing.examples]
    decoded: Any
    if listing.medium is SOUNDS:
        frames = options.seconds and mel.frames_in(options.seconds)
        decoded = sounds.decode(paths, options.skip_corrupt, int(frames or 0) or None)
        make: Any = partial(sounds.AudioData, rate=decoded.rate)
    else:
        from datjax.data.images.decoding import decode  # and with it Pillow

        decoded = decode(paths, options, listing.origin, accept_truncated=accept_truncated)
        about = {"aspect": decoded.aspect, "value_range": decoded.value_range}
        make = partial(DomainData, pixels=IMAGENET, **about)
    examples = [listing.examples[i] for i in decoded.kept]
    if listing.measured:
        targets, y = listing.measured.names, listing.measured.values[decoded.kept]
    else:
        targets, y = (), _numbered([example.label for example in examples], classes)
    domain = _numbered([example.domain for example in examples], domains)

    notes = [*listing.notes, *decoded.notes]
    for i, name in enumerate(domains):
        if i not in domain:
            raise UserError(f"Domain {name!r} of {listing.origin} has no {noun} that can be read.")
    if classes:
        present = np.zeros((len(domains), len(classes)), bool)
        present[domain, y] = True
        notes += absence_notes(present, domains, classes, noun)
    return make(
        domains=domains,
        classes=classes,
        targets=targets,
        x=decoded.x,
        y=y,
        domain=domain,
        fingerprint=fingerprint(domains, classes or targets, decoded.digests, y, domain),
        notes=tuple(notes),
        files=tuple(example.path for example in examples),
    )


def check_classes(listing: Listing) -> None:
    classes = listing.classes
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"There must be from 2 to {MAX_CLASSES:,} classes, and {listing.origin} has "
            f"{len(classes):,}: {some(classes)}. {LAYOUT}"
        )


def list_folder(root: Path) -> Listing:
    """A user's folder, in which every subfolder with examples is a domain."""
    folders, files = children(root)
    medium = medium_of(list(walk(root)))
    listing = list_domains(root, {folder.name: folder for folder in folders}, files, medium)
    # Without this, train/domain/class/file would load with its domains as the classes.
    if not any(example.path.parents[2] == root for example in listing.examples):
        raise UserError(f"{_wrong_level(root, medium)} {LAYOUT}")
    check_classes(listing)
    return listing


def list_domains(
    root: Path, folders: Mapping[str, Path], ignored: Sequence[Path] = (), medium: Medium = IMAGES
) -> Listing:
    """The files under each domain's class folders, with one list of classes for all."""
    examples, ignored, notes = [], list(ignored), []
    for domain, folder in folders.items():
        class_folders, loose = children(folder)
        ignored += loose
        for class_folder in class_folders:
            for path in walk(class_folder):
                if medium.has(path):
                    examples.append(Example(path, domain, class_folder.name))
                else:
                    ignored.append(path)
    domains = tuple(dict.fromkeys(example.domain for example in examples))
    classes = tuple(sorted({example.label for example in examples}))
    if empty := [repr(name) for name in folders if name not in domains]:
        notes.append(f"Ignored {counted(len(empty), 'folder')} without class/file: {some(empty)}.")
    if ignored:
        names = [path.relative_to(root) for path in ignored]
        notes.append(
            f"Ignored {counted(len(names), 'file')} outside a class folder or without the "
            f"extension of {medium.noun}s: {some(names)}."
        )
    return Listing(root, domains, classes, examples, tuple(notes), medium=medium)


def children(folder: Path) -> tuple[list[Path], list[Path]]:
    """Subfolders and files, sorted as strings, without what operating systems leave behind."""
    folders: list[Path] = []
    files: list[Path] = []
    try:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if not entry.name.startswith(".") and entry.name.casefold() not in STRAYS:
                (folders if entry.is_dir() else files).append(folder / entry.name)
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    return folders, files


def named(folder: Path, *names: str) -> list[Path]:
    """The subfolders that spell one of `names`, whatever their case, spaces, `-` and `_`."""
    wanted = {plain(name) for name in names}
    subfolders = children(folder)[0] if folder.is_dir() else []
    return [subfolder for subfolder in subfolders if plain(subfolder.name) in wanted]


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file under `folder`. Links are followed, unless they lead back up."""
    real = folder.resolve()
    if any(visited.is_relative_to(real) for visited in above):
        return
    folders, files = children(folder)
    yield from files
    for subfolder in folders:
        yield from walk(subfolder, (*above, real))


def _numbered(names: Sequence[str], choices: Sequence[str]) -> np.ndarray:
    number = {name: i for i, name in enumerate(choices)}
    return np.array([number[name] for name in names], np.int32)


def _wrong_level(root: Path, medium: Medium) -> str:
    images = filter(medium.has, walk(root))
    image = max(images, key=lambda path: len(path.parts), default=None)
    if image is None:
        return f"{root} holds no images, such as .png or .jpg, and no sounds, such as .wav."
    example = image.relative_to(root)
    if len(example.parts) > 3:
        return (
            f"The {medium.noun}s in {root} lie too deep, as in {example}. "
            f"Did you mean the folder {image.parents[2]}?"
        )
    return (
        f"The {medium.noun}s in {root} do not lie deep enough, as in {example}. If this is one "
        "domain or class, name the folder that holds all the domains."
    )
