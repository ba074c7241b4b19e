"""Pinning pretrained files, so that all the runs of a study begin from the same network.

A repository on the hub is pinned by its commit, which later runs then ask for. Local files are
pinned by their content, and a study refuses to go on if that has changed.
"""

import functools
import hashlib
from pathlib import Path

from datjax.models import hub
from datjax.models.image_inputs import FILES
from datjax.models.text_inputs import MODULES, OF_MODEL, TOKENIZER_CONFIG
from datjax.models.weights import FILE_NAME, find_weights, weight_files
from datjax.support.files import user_path

CONTENT = "sha256:"  # begins the pin of local files. That of a repository is like @COMMIT


def find_pin(source: str, earlier: str | None, is_plain: bool) -> str:
    """Return the pin of a value of `weights`, or of a model `hf:SOURCE`. A commit never moves."""
    if earlier and not earlier.startswith(CONTENT):
        return earlier
    is_model, place = source.startswith(hub.PREFIX), source.removeprefix(hub.PREFIX)
    main_file = hub.find_file(place, hub.CONFIG) if is_model else find_weights(place)
    if not user_path(place).exists():
        return f"@{main_file.parent.name}"  # the hub's cache has a folder for each commit
    files = _descriptions(main_file.parent, is_plain) if is_model else weight_files(main_file)
    digests = (_digest(file, (file.stat().st_size, file.stat().st_ctime_ns)) for file in files)
    return CONTENT + hashlib.sha256(b"".join(digests)).hexdigest()


def _descriptions(folder: Path, is_plain: bool) -> list[Path]:
    """Return the files that say how a model is built and fed, and those of its later layers."""
    names = hub.CONFIG, "preprocessor_config.json", "tokenizer.json", "sentence_bert_config.json"
    files = [folder / name for name in (*names, "1_Pooling/config.json")]
    if not is_plain:
        names = FILES[0], MODULES, OF_MODEL, TOKENIZER_CONFIG
        modules = hub.optional_json(str(folder), MODULES, list)[1:]
        files += [folder / name for name in names]
        files += [folder / m["path"] / name for m in modules for name in (hub.CONFIG, FILE_NAME)]
    return [file for file in files if file.is_file()]


@functools.cache
def _digest(file: Path, version: object) -> bytes:
    """Hash a file once for all of a study's methods. `version` changes when the file does."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()
