"""How each kind of file that datjax writes for a user is recognised, by its content alone."""

import re
from pathlib import Path
from typing import Literal

Kind = Literal["model", "export", "report", "figure", "study file", "table of predictions"]

FIGURE_CREATOR = "datjax figure"  # in the metadata of a PNG, a PDF or an SVG
STUDY_FILE_COMMENT = "# Written by datjax report --settings."
HEAD = 4096  # bytes, within which a file's beginning is matched

_BEGINNINGS: dict[Kind, list[bytes]] = {
    "model": [rb'.{8}\{"__metadata__":\{"datjax":'],
    "export": [
        rb"\x08.\x12\x06datjax",  # ONNX's version, and then its producer
        rb'\{\n  "input": \{\n    "kind": "\w+",\n    "dtype": ',  # the description of an artefact
    ],
    "report": [
        r"[^\n]*(\n[^\n]+){0,3}\s·\s(rules?|models)\s".encode(),  # a caption, which may wrap
        r"### [^\n]*\n\n[^\n]* · (rules?|models) ".encode(),
        rb'\{\n  "cells": \[',
        rb"dataset,algorithm,test_domain,train_domain,rule,metric,mean,stderr,",
        rb"% Written by datjax ",
        r"\s*<!doctype html>.* · datjax report</title>".encode(),
    ],
    "figure": [
        rb"\x89PNG.*tEXtSoftware\x00" + FIGURE_CREATOR.encode(),
        rb"<\?xml .*<dc:title>" + FIGURE_CREATOR.encode(),
    ],
    "table of predictions": [rb"algorithm,trial,test_domain,row,label"],
    "study file": [re.escape(STUDY_FILE_COMMENT.encode())],
}


def is_output(file: Path, kind: Kind) -> bool:
    """Return whether datjax wrote `file`, as an output of this kind."""
    with file.open("rb") as opened:
        head = opened.read(HEAD)
    if any(re.match(pattern, head, re.DOTALL) for pattern in _BEGINNINGS[kind]):
        return True
    if kind == "figure" and head.startswith(b"%PDF"):  # whose metadata come last
        return f"/Creator ({FIGURE_CREATOR})".encode() in file.read_bytes()
    return kind == "export" and _is_artefact(file)


def _is_artefact(file: Path) -> bool:
    """Recognise an artefact of `jax.export` by its description, as it can hold no signature."""
    description = file.with_name(f"{file.name}.json")
    is_described = description.is_file() and is_output(description, "export")
    return is_described and b"StableHLO_v" in file.read_bytes()
