"""Images or recordings filed as domain/class/file."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datjax.data.domains import MAX_CLASSES, DomainData, absence_notes, fingerprint
from datjax.data.listings.media import Medium, medium_of
from datjax.data.options import DataOptions
from datjax.data.tabular.cells import Coded, Merged, categorise, code, key, spelling
from datjax.data.tabular.merged_values import loss_notes, reading_loss
from datjax.data.tabular.quantities import Measured
from datjax.errors import UserError
from datjax.support.former_rules import Former
from datjax.support.messages import abbreviate_list, counted
from datjax.support.names import normalise_name
from datjax.support.signatures import is_output

STRAYS = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir"})  # and all hidden names
LAYOUT = (
    "Images or sounds must be filed as FOLDER/domain/class/file, as in FOLDER/sketch/dog/1.png."
)


class Example(NamedTuple):
    """One file, with the names of its domain and its class."""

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
    medium: Medium
    notes: tuple[str, ...] = ()
    measured: Measured | None = None  # each example's targets, in place of classes


def load_listing(listing: Listing, options: DataOptions) -> DomainData:
    """Decode the files, and give each its label and its domain."""
    domains, classes, noun = listing.domains, listing.classes, listing.medium.noun
    paths = [example.path for example in listing.examples]
    decoded = listing.medium.decode(paths, options, listing.origin)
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
        notes += absence_notes(domain, y, domains, classes, noun)
    return decoded.make_data(
        domains=domains,
        classes=classes,
        targets=targets,
        y=y,
        domain=domain,
        fingerprint=fingerprint(domains, classes or targets, decoded.file_hashes, y, domain),
        notes=tuple(notes),
        files=tuple(example.path for example in examples),
    )


def _check_classes(listing: Listing) -> None:
    """Refuse a listing with too few classes or too many."""
    classes = listing.classes
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"There must be from 2 to {MAX_CLASSES:,} classes, and {listing.origin} has "
            f"{len(classes):,}: {abbreviate_list(classes)}. {LAYOUT}"
        )


def list_folder(root: Path, media: Sequence[Medium]) -> Listing:
    """List a user's folder, in which every subfolder with examples is a domain."""
    folders, files = children(root)
    medium = medium_of(list(walk(root)), media)
    listing = list_domains(root, {folder.name: folder for folder in folders}, medium, files)
    # Without this, train/domain/class/file would load with its domains as the classes.
    deeper = [example.path for example in listing.examples if example.path.parents[2] != root]
    if len(deeper) == len(listing.examples):
        raise UserError(f"{_wrong_level(root, medium, media)} {LAYOUT}")
    _check_classes(listing)
    if 2 * len(deeper) <= len(listing.examples):
        return listing
    note = (
        f"Most {medium.noun}s lie in further folders, as in {deeper[0].relative_to(root)}. The "
        f"classes are taken to be {abbreviate_list(listing.classes)}. {LAYOUT}"
    )
    return replace(listing, notes=(*listing.notes, note))


def list_domains(
    root: Path,
    folders: Mapping[str, Path],
    medium: Medium,
    ignored: Sequence[Path] = (),
) -> Listing:
    """List the files under each domain's class folders, with one list of classes for all."""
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
        notes.append(
            f"Ignored {counted(len(empty), 'folder')} without class/file: {abbreviate_list(empty)}."
        )
    if ignored:
        names = [path.relative_to(root) for path in ignored]
        notes.append(
            f"Ignored {counted(len(names), 'file')} outside a class folder or without the "
            f"extension of {medium.noun}s: {abbreviate_list(names)}."
        )
    return Listing(root, domains, classes, examples, medium, tuple(notes))


def coded_names(listing: Listing, options: DataOptions) -> tuple[Coded, Coded, list[str]]:
    """Return each example's class and domain, read like cells, and notes of any merging."""
    _, domains, classes = zip(*listing.examples, strict=True)
    if Former.PLAIN_NAMES in options.former_rules:
        return code(classes), code(domains), []
    names = {"class": np.array(classes, object), "domain": np.array(domains, object)}
    by_role = {role: categorise(cells, verbatim=options.verbatim) for role, cells in names.items()}
    if any((coded.codes < 0).any() for coded in by_role.values()):
        raise UserError(f"A folder in {listing.origin} has only spaces for a name. Rename it.")
    if Former.GUESSED_CELLS not in options.former_rules:
        for role, parents in {"class": domains, "domain": [""] * len(domains)}.items():
            by_role[role] = _with_siblings_apart(by_role[role], names[role], parents)
    notes = loss_notes(reading_loss(role, names[role], coded) for role, coded in by_role.items())
    reworded = [note.replace(": column ", ": the folders of ", 1) for note in notes]
    return by_role["class"], by_role["domain"], reworded


def _with_siblings_apart(coded: Coded, names: np.ndarray, parents: Sequence[str]) -> Coded:
    """Give each spelling its own value, of any letter that one parent folder has in both cases.

    A and a were then meant apart. Dog beside dog is more likely a slip, and may hide a leak.
    """
    siblings = {(parent, spelling(name)) for parent, name in set(zip(parents, names, strict=True))}
    tally = Counter((parent, key(name)) for parent, name in siblings)
    contested = {same for (_, same), count in tally.items() if count > 1 and len(same) == 1}
    if not (own := {name: spelling(name) for name in set(names) if key(name) in contested}):
        return coded
    merged_names = np.array(coded.names, object)[coded.codes]
    apart = Merged(*code(list(map(own.get, names, merged_names))))
    # A model spells the other names as its training domains do.
    spellings = coded.spellings if isinstance(coded, Merged) else merged_names
    apart.spellings = np.array(list(map(own.get, names, spellings)), object)
    return apart


def children(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return subfolders and files, sorted by name, without what systems and datjax leave there."""
    folders: list[Path] = []
    files: list[Path] = []
    try:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if not entry.name.startswith(".") and entry.name.casefold() not in STRAYS:
                (folders if entry.is_dir() else files).append(folder / entry.name)
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    folders = [subfolder for subfolder in folders if not _is_study(subfolder)]
    return folders, [file for file in files if not _is_figure(file)]


def _is_figure(file: Path) -> bool:
    """Return whether datjax drew this file, which is then no example, wherever it was put."""
    try:
        return file.suffix == ".png" and file.is_file() and is_output(file, "figure")
    except OSError:  # which decoding the file will report
        return False


def _is_study(folder: Path) -> bool:
    """Return whether a folder is a study, whose figures are no examples.

    Medical images may come with a study.json too, so it must also hold runs.
    """
    return os.path.exists(folder / "study.json") and any(folder.glob("*_draw*_trial*"))  # noqa: PTH110


def named(folder: Path, *names: str) -> list[Path]:
    """Return the subfolders that spell one of `names`, whatever their case, spaces, `-` and `_`."""
    wanted = {normalise_name(name) for name in names}
    subfolders = children(folder)[0] if folder.is_dir() else []
    return [subfolder for subfolder in subfolders if normalise_name(subfolder.name) in wanted]


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield every file under `folder`. Links are followed, unless they lead back up."""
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


def _wrong_level(root: Path, medium: Medium, media: Sequence[Medium]) -> str:
    """Explain why no file lies at the depth of domain/class/file."""
    images = filter(medium.has, walk(root))
    image = max(images, key=lambda path: len(path.parts), default=None)
    if image is None:
        return f"{root} holds no {' and no '.join(map(str, media))}."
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
