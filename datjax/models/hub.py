"""The files of a pretrained model, in a folder or on the Hugging Face hub."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from datjax.errors import UserError, first_line
from datjax.support.files import user_path

PREFIX = "hf:"
CONFIG = "config.json"
REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?")  # maybe with a revision


class Absent(UserError):
    """The model has no such file, or it cannot be fetched."""

    is_sure = True  # and not only for want of a connection


def hub_name(model: str) -> str | None:
    """Return `hf:SOURCE` if `model` names a repository or a folder, and otherwise None."""
    is_marked = model[: len(PREFIX)].lower() == PREFIX
    source = model[len(PREFIX) :].strip() if is_marked else model
    if source and (user_path(source) / CONFIG).is_file():
        return f"{PREFIX}{user_path(source).resolve()}"
    if is_marked and REPOSITORY_ID.fullmatch(source):
        return PREFIX + source
    if is_marked or "/" in source or (source and user_path(source).is_dir()):
        raise UserError(
            f"The model {model} is no folder with a {CONFIG}. One on the Hugging Face hub is named "
            f"{PREFIX}OWNER/NAME, as in {PREFIX}facebook/dinov2-base."
        )
    return None


def is_repository(weights: str) -> bool:
    """Return whether a value of `weights` names a repository, and no local file."""
    path = user_path(weights)
    return not (path.exists() or path.suffix == ".safetensors") and bool(
        REPOSITORY_ID.fullmatch(weights)
    )


def find_file(source: str, name: str) -> Path:
    """Return a file of a folder, or of a repository, from which it is downloaded once."""
    if (folder := user_path(source)).is_dir() or not REPOSITORY_ID.fullmatch(source):
        if not (folder / name).is_file():
            raise Absent(f"There is no file {folder / name}.")
        return folder / name
    import huggingface_hub as hub

    repository, _, suffix = source.partition("@")
    revision = suffix or None
    try:
        cached = hub.try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None:  # the cache knows that there is none
            raise Absent(f"The repository {source} has no file {name}.")
        # Without a network this fails at once, where the download retries for over 20 seconds.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, name, revision=revision))
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except Absent:
        raise
    except Exception as error:  # the hub's errors and its HTTP client's share no narrower base
        absent = Absent(
            f"{source} is no local file, and its {name} could not be fetched from the Hugging "
            f"Face hub ({first_line(error)}). Check the name and the connection, or download "
            "the model elsewhere and pass it as --weights FILE or --model FOLDER."
        )
        status = getattr(getattr(error, "response", None), "status_code", 0)
        absent.is_sure = status in (403, 404)
        if status == 404:
            _remember_absence(
                hub.try_to_load_from_cache(repository, CONFIG, revision=revision), name
            )
        raise absent from error


def _remember_absence(cached_config: object, name: str) -> None:
    """Note in the hub's cache, as its own library does, that a commit has no such file.

    A machine without a connection can then tell this from a file that was never fetched.
    """
    if isinstance(cached_config, str):
        snapshot = Path(cached_config).parent
        mark = snapshot.parents[1] / ".no_exist" / snapshot.name / name
        with contextlib.suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def read_json(source: str, name: str, kind: type = dict) -> Any:
    """Read a JSON file of a folder or a repository, which holds a dictionary or another `kind`."""
    path = find_file(source, name)
    try:
        return kind(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: it is damaged or is no JSON ({error}).") from None


def optional_json(source: str, name: str, kind: type = dict) -> Any:
    """Read a file that a model need not have. Its absence gives an empty `kind`, if it is sure."""
    try:
        return read_json(source, name, kind)
    except Absent as absent:
        if absent.is_sure:
            return kind()
        raise UserError(
            f"The hub cannot be asked whether {source} has a file {name}, which would say how the "
            "model is to be used. Run this once with a connection (--dry-run will do), or pass a "
            "folder with all the model's files as --model FOLDER."
        ) from absent
