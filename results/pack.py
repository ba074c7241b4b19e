"""Packs a study's records as one archive: python results/pack.py STUDY NAME.tar.xz

The same records give the same bytes. Models, logs and this machine's paths stay out.
"""

import argparse
import io
import json
import re
import tarfile
from pathlib import Path
from typing import Any

from datjax.errors import UserError
from datjax.study.store.archives import RUN_FILES, SUFFIX
from datjax.study.store.records import RECORDS_CHECKSUM, json_lines, read_study
from datjax.study.store.spec import FILE_NAME
from datjax.support.files import BLANK, replacing

FOLDERS = re.compile(r"^/.*/|(?<=[\s'\"(=])/\S*/")  # of a path that is a text, or is in one
CHECKSUMS = {*BLANK, RECORDS_CHECKSUM}  # of the files as they were; the archive has its own


def portable(value: Any) -> Any:
    """An absolute path keeps only its last name, and the benchmarks' folder is the reader's own."""
    if isinstance(value, dict):
        return {key: None if key == "data_dir" else portable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [portable(item) for item in value]
    return FOLDERS.sub("", value) if isinstance(value, str) else value


def pack(study: Path, archive: Path) -> None:
    results = read_study(study).results
    if any("damaged" in result.outcome for result in results):
        raise UserError(f"{study} has damaged runs. Train them again first.")
    runs = sorted(result.run.name for result in results)
    files = {FILE_NAME: [json.loads((study / FILE_NAME).read_bytes())]}
    for name in (f"{run}/{file}" for file in RUN_FILES for run in runs):
        if (study / name).exists():
            files[name] = json_lines(study / name)
    with replacing(archive) as temporary, tarfile.open(temporary, "w:xz") as tar:
        for name, lines in files.items():
            kept = ({key: line[key] for key in line if key not in CHECKSUMS} for line in lines)
            content = "".join(json.dumps(portable(line)) + "\n" for line in kept).encode()
            member = tarfile.TarInfo(f"{archive.name.removesuffix(SUFFIX)}/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="a study's folder")
    parser.add_argument("archive", type=Path, help=f"ends with {SUFFIX}")
    arguments = parser.parse_args()
    if not arguments.archive.name.endswith(SUFFIX):
        parser.error(f"the archive's name must end with {SUFFIX}")
    try:
        pack(arguments.study, arguments.archive)
    except (UserError, OSError) as error:
        parser.error(str(error))
