"""Published data sets that are kept as domain/class/file: finding, checking and installing one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from datjax.data.benchmarks import downloads
from datjax.data.domains import DomainData
from datjax.data.kinds.images import PUBLISHED_IMAGES
from datjax.data.listings.folders import Listing, children, list_domains, load_listing, named
from datjax.data.options import DataOptions
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list


@dataclass(frozen=True)
class FolderSet:
    """A published data set of images, described so that a copy can be found and checked."""

    name: str
    folder: str  # as DomainBed names it
    domains: tuple[str, ...]
    classes: tuple[str, ...] | int  # their names, or only how many there are
    counts: tuple[int, ...] | None  # of images in each domain, as published
    other_total: int | None = None  # of another cut that is in use
    below: str = ""  # a level between domain and class
    notes: tuple[str, ...] = ()
    arrange: Callable[[Path], None] | None = None  # files the unpacked archives by domain and class

    @property
    def num_classes(self) -> int:
        return self.classes if isinstance(self.classes, int) else len(self.classes)

    def load(self, options: DataOptions, trial: int) -> DomainData:
        root = options.data_root
        folder = self._find(root)
        if folder is None:
            raise UserError(
                f"{self.name} is not in {root}: there should be a folder {root / self.folder} "
                f"that holds {', '.join(self.domains)}. Name the place of your copy with "
                f"--data-dir, or run `datjax data download {self.name}`"
                f"{' with the same --data-dir' if options.data_dir else ''}."
            )
        data = load_listing(self._list(folder), options)
        return replace(data, notes=(*self._count_notes(data), *self.notes, *data.notes))

    def download(self, root: Path) -> Path:
        """Return the data set's folder under `root`, and fetch it if it is not there.

        Archives that lie in `root` are not fetched again.
        """
        if existing := self._find(root):
            return existing
        target, remotes = root / self.folder, downloads.REMOTES[self.folder]

        def build(scratch: Path) -> Path:
            unpacked = scratch / self.folder
            unpacked.mkdir()
            for remote in remotes:
                _fetch_and_unpack(remote, root / remote.name, unpacked, target)
            try:
                if self.arrange:
                    self.arrange(unpacked)
                # An archive's top folder has a name of its own, such as PACS's `kfold`.
                top = next(filter(self._has_all_domains, children(unpacked)[0]), unpacked)
                self._list(top)
            except UserError as error:
                cause = str(error).replace(str(unpacked), "the download")
                raise UserError(
                    f"What came from {abbreviate_list([remote.url for remote in remotes])} is not "
                    f"{self.name}. {cause} Nothing was kept. Put a copy in {target} by hand."
                ) from error
            return top

        return downloads.install(target, build)

    def _find(self, root: Path) -> Path | None:
        return next(
            filter(self._has_all_domains, [*named(root, self.folder, self.name), root]), None
        )

    def _has_all_domains(self, folder: Path) -> bool:
        return all(named(folder, domain) for domain in self.domains)

    def _list(self, folder: Path) -> Listing:
        """List the images in `folder`, and refuse it if its domains or classes are others."""
        folders = {
            domain: path / self.below
            for domain in self.domains
            for path in named(folder, domain)[:1]
        }
        listing = list_domains(folder, folders, PUBLISHED_IMAGES)
        if empty := [domain for domain in self.domains if domain not in listing.domains]:
            raise UserError(f"There is no class/image of {abbreviate_list(empty)} in {folder}.")
        expected = listing.classes if isinstance(self.classes, int) else self.classes
        if unknown := [repr(name) for name in listing.classes if name not in expected]:
            raise UserError(
                f"The class folder {abbreviate_list(unknown)} in {folder} is not one of "
                f"{self.name}'s: {', '.join(expected)}."
            )
        if len(expected) != self.num_classes:
            raise UserError(
                f"{self.name} has {self.num_classes} classes, but there are {len(expected)} in "
                f"{folder}."
            )
        return replace(listing, classes=expected)

    def _count_notes(self, data: DomainData) -> list[str]:
        """Return a note if the domains do not have the published numbers of images."""
        differences = [
            f"{self.domains[i]} has {count:,}, not {published:,}"
            for i, published in enumerate(self.counts or ())
            if (count := len(data.rows(i))) != published
        ]
        if not differences or len(data.y) == self.other_total:
            return []
        return [f"The image counts differ from the published ones: {'; '.join(differences)}."]


def _fetch_and_unpack(
    remote: downloads.Remote, by_hand: Path, unpacked: Path, target: Path
) -> None:
    """Unpack the archive that the user saved at `by_hand`, or else download it first."""
    fetched, at_hand = unpacked.with_name(remote.name), by_hand.is_file()
    try:
        if not at_hand:
            downloads.fetch(remote, fetched)
        downloads.unpack(by_hand if at_hand else fetched, unpacked)
    except downloads.BadDownload as error:
        problem = f"unpack {by_hand}" if at_hand else f"download {remote.url}"
        page = f" If the link is dead, see the authors' page, {remote.page}" if remote.page else ""
        raise UserError(
            f"Cannot {problem}: {error}. Nothing was kept. Save {remote.url} as {by_hand} by hand "
            f"and run this command again, or put an unpacked copy in {target}.{page}"
        ) from error
    fetched.unlink(missing_ok=True)
