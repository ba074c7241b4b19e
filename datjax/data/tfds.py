"""A prepared TensorFlow Datasets data set, copied once into the cache as a table or a manifest."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from pyarrow import parquet

from datjax.data.domains import fingerprint
from datjax.data.options import DataOptions
from datjax.data.tabular.cells import text
from datjax.data.tabular.sheets import Sheet, require_named
from datjax.errors import UserError
from datjax.support.files import Lock, replacing, user_path

VERSION = "1"  # of the copy's layout
SPLIT = "split"  # the column that names each example's split


def export(name: str, options: DataOptions) -> tuple[Path, DataOptions]:
    """Return a Parquet file of all splits, a column for each feature, and options to read it."""
    builder = _builder(name, options)
    prepared = Path(builder.data_dir).resolve()
    stamps = [f"{file} {file.stat().st_mtime_ns}" for file in sorted(prepared.iterdir())]
    folder = options.cache_root / "tfds" / fingerprint((VERSION, *stamps))[:24]
    features = dict(_flatten(builder.info.features))
    table = folder / "data.parquet"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with Lock(folder / "lock"):
            if not table.exists():
                with replacing(table) as temporary:
                    _copy(builder, features, folder).to_parquet(temporary, index=False)
    except OSError as error:
        raise UserError(
            f"Cannot copy tfds:{name} into the cache in {options.cache_root}: {error}. Choose "
            "another folder with --cache-dir."
        ) from error

    images = [name for name, feature in features.items() if _is_image(feature)]
    images = [name for name in images if name not in options.ignore]
    if len(images) == 1:  # other features may hold the names of files that are not there
        options = replace(options, path_column=options.path_column or images[0])
    if SPLIT not in features:
        options = replace(options, ignore=(*options.ignore, SPLIT))
    columns = dict.fromkeys(parquet.read_schema(table).names, np.empty(0))
    require_named(Sheet(f"tfds:{name}", columns, np.empty(0)), options)
    return table, options


def _builder(name: str, options: DataOptions) -> Any:
    """Open a prepared data set from its files alone: `tfds.builder` would ask the network."""
    from tensorflow_datasets.core import constants, read_only_builder, registered

    data_dir = user_path(options.data_dir or constants.DATA_DIR)
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=data_dir)
    except (registered.DatasetNotFoundError, ValueError):
        raise UserError(
            f"There is no prepared TFDS data set {name!r} in {data_dir}. Prepare it with "
            "`tfds build NAME --file_format=array_record`, or name its folder with --data-dir."
        ) from None
    if getattr(builder.info.file_format, "value", None) not in ("array_record", "parquet"):
        raise UserError(
            f"tfds:{name} is stored in a format that only TensorFlow reads. Prepare it again with "
            "`tfds build NAME --file_format=array_record --overwrite`."
        )
    return builder


def _copy(builder: Any, features: Mapping[str, Any], folder: Path) -> pd.DataFrame:
    """Return all the examples as a frame, and save their images under `folder`."""
    rows: list[dict[str, Any]] = []
    for split, examples in sorted(builder.as_data_source().items()):
        for example in examples:
            row: dict[str, Any] = {SPLIT: split}
            for i, (name, value) in enumerate(_flatten(example)):
                feature = features.get(name)
                if _is_image(feature):
                    row[name] = f"{len(rows) // 1000}/{len(rows)}-{i}.png"
                    _save_image(value, folder / row[name])
                elif _is_class(feature):
                    row[name] = features[name].int2str(int(value)) if value >= 0 else ""
                elif feature is not None and feature.shape == ():
                    row[name] = text(value) if isinstance(value, bytes | str) else value
                elif feature is not None and len(feature.shape) == 1 and feature.shape[0]:
                    row |= {f"{name}[{j}]": entry for j, entry in enumerate(value)}
            rows.append(row)
    classes = [name for name, feature in features.items() if _is_class(feature)]
    return pd.DataFrame(rows).astype(dict.fromkeys(classes, "category"))


def _flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested features, under a name such as `outer/inner`."""
    from tensorflow_datasets import features

    for name, value in sorted(tree.items()):
        if isinstance(value, dict | features.FeaturesDict):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _is_class(feature: Any) -> bool:
    from tensorflow_datasets import features

    return isinstance(feature, features.ClassLabel)


def _is_image(feature: Any) -> bool:
    from tensorflow_datasets import features

    if isinstance(feature, features.Tensor) and feature.np_dtype == np.uint8:
        return len(feature.shape) == 3 and feature.shape[2] in (1, 3, 4)
    return isinstance(feature, features.Image)


def _save_image(pixels: np.ndarray, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    image.save(path, "TIFF" if image.mode == "F" else "PNG", compress_level=1)
