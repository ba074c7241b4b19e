"""TerraIncognita, cut from Caltech Camera Traps' ECCV 2018 images and annotations."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from datjax.errors import UserError

DOMAINS = ("location_100", "location_38", "location_43", "location_46")
CLASSES = (
    *("bird", "bobcat", "cat", "coyote", "dog"),
    *("empty", "opossum", "rabbit", "raccoon", "squirrel"),
)
LATER_TOTAL = 24_330  # of images, by the annotations as they were revised
IMAGES, ANNOTATIONS = "eccv_18_all_images_sm", "eccv_18_annotation_files"
PARTS = ("cis_test", "cis_val", "train", "trans_test", "trans_val")


def cut(folder: Path) -> None:
    """Copy each image of the four locations under every class that it is annotated with."""
    try:
        for part in PARTS:
            for domain, label, name in _labels(folder / ANNOTATIONS / f"{part}_annotations.json"):
                (folder / domain / label).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / IMAGES / name, folder / domain / label / name)
        shutil.rmtree(folder / IMAGES)
        shutil.rmtree(folder / ANNOTATIONS)
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"The images and annotations do not fit together: {error}.") from error


def _labels(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield the domain, class and file name of each annotation that belongs to the data set."""
    coco = json.loads(path.read_bytes())
    images = {image["id"]: image for image in coco["images"]}
    labels = {category["id"]: category["name"] for category in coco["categories"]}
    for annotation in coco["annotations"]:
        image, label = images[annotation["image_id"]], labels[annotation["category_id"]]
        domain = f"location_{image['location']}"
        if domain in DOMAINS and label in CLASSES:
            yield domain, label, Path(image["file_name"]).name  # never a path out of the folder
