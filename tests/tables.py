"""A small generated table of patients, and ways to save and load it."""

import zipfile
from xml.sax.saxutils import escape

import numpy as np

from datjax.data.kinds.table import TablePreprocessing
from tests.sources import fitted_preprocessing, load_data

HEADER = ["site", "age", "sex", "dose", "smoker", "outcome"]
SITES = ["Genève", "Oslo", "Porto"]
ROWS = [
    [
        SITES[i % 3],
        30 + 7 * i % 19,
        ["Female", "Male"][i // 2 % 2],
        "" if i % 5 == 4 else (i * i % 11) / 4 + 0.125 * (i % 2),
        i % 4 == 1,
        ["ill", "well"][i * i % 7 % 2],
    ]
    for i in range(24)
]
X = np.float32([[r[1], r[2] == "Male", np.nan if r[3] == "" else r[3], r[4]] for r in ROWS])


def as_text(rows=(HEADER, *ROWS), separator=",", cell=str):
    return "".join(separator.join(map(cell, row)) + "\n" for row in rows)


def write(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def load(path, **options):
    return load_data(path, **{"label": "outcome", "domain": "site", **options})


def fitted(data, **options):
    """As a saved model has it."""
    form = fitted_preprocessing(data, **options)
    return TablePreprocessing.model_validate_json(form.model_dump_json())


def write_xlsx(path, **sheets):
    """The least that Excel's format needs, with typed cells."""
    schemas = "http://schemas.openxmlformats.org"
    main = f'xmlns="{schemas}/spreadsheetml/2006/main"'
    relations = f"{schemas}/officeDocument/2006/relationships"

    def cell(value, at):
        if str(value).startswith("#"):
            return f'<c r="{at}" s="0" t="e"><f>1/0</f><v>{value}</v></c>'
        if isinstance(value, str):
            return f'<c r="{at}" t="inlineStr"><is><t>{escape(value)}</t></is></c>' * bool(value)
        return f'<c r="{at}" t="{"b" if isinstance(value, bool) else "n"}"><v>{value + 0}</v></c>'

    def row(number, values):
        cells = (cell(value, f"{chr(65 + i)}{number}") for i, value in enumerate(values))
        return f'<row r="{number}">{"".join(cells)}</row>'

    def links(targets, kind):
        items = "".join(
            f'<Relationship Id="r{i}" Type="{relations}/{kind}" Target="{target}"/>'
            for i, target in enumerate(targets, 1)
        )
        return (
            f'<Relationships xmlns="{schemas}/package/2006/relationships">{items}</Relationships>'
        )

    files = [f"worksheets/sheet{i + 1}.xml" for i in range(len(sheets))]
    names = "".join(
        f'<sheet name="{name}" sheetId="{i}" r:id="r{i}"/>' for i, name in enumerate(sheets, 1)
    )
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("_rels/.rels", links(["xl/workbook.xml"], "officeDocument"))
        book.writestr("xl/_rels/workbook.xml.rels", links(files, "worksheet"))
        book.writestr(
            "xl/workbook.xml",
            f'<workbook {main} xmlns:r="{relations}"><sheets>{names}</sheets></workbook>',
        )
        for file, rows in zip(files, sheets.values(), strict=True):
            body = "".join(map(row, range(1, len(rows) + 1), rows))
            book.writestr(
                f"xl/{file}", f"<worksheet {main}><sheetData>{body}</sheetData></worksheet>"
            )
    return path
