"""The single files that are written with --out."""

from pathlib import Path

from datjax.errors import UserError
from datjax.files import replacing, user_path
from datjax.study.records import DONE, MODEL, RECORDS, STOPPED
from datjax.study.spec import FILE_NAME


def output_file(out: Path) -> Path:
    """`out`, unless a file written there would take the place of a study's own."""
    out = user_path(out)
    if out.is_dir():
        raise UserError(f"--out needs a file's name, and {out} is a folder.")
    if out.name in (FILE_NAME, RECORDS, MODEL, DONE, STOPPED):
        raise UserError(f"Writing {out} could take the place of results. Use another --out.")
    return out


def model_file(out: Path) -> Path:
    """For a model that is made from another. Outside a study, it may have a run's model's name."""
    out = user_path(out)
    if out.suffix != ".safetensors":
        raise UserError(f"--out is a model's file. Name it like {out.stem}.safetensors.")
    return output_file(out) if out.is_dir() or out.with_name(RECORDS).exists() else out


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.write_bytes(content)
