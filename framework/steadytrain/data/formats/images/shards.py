"""Images in Parquet and tar shards."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from steadytrain.batching.config import DataConfig
from steadytrain.batching.problems import Problem
from steadytrain.data.formats.images import folders
from steadytrain.data.formats.shards.finding import Shards
from steadytrain.data.formats.shards.members import Media, Stored
from steadytrain.data.formats.shards.rows import ShardRows
from steadytrain.data.formats.split_names import are_splits_of_one_corpus
from steadytrain.data.formats.tables.columns import Role
from steadytrain.data.formats.tables.json_rows import Row
from steadytrain.data.images.files import upright_size

IMAGES = Media("image", tuple(sorted(folders.SUFFIXES)), upright_size)


def image_rows(shards: Shards, text: Role, config: DataConfig) -> Iterator[Row | Problem]:
    return ShardRows(IMAGES, folders.FILE_COLUMN, text, config).of(shards)


def with_folder_labels(
    rows: Iterable[Row | Problem], class_names: folders.ClassNames
) -> list[Row | Problem]:
    """In a tar of nothing but class folders, those are the labels."""
    listed = list(rows)
    images = [row[1] for row in listed if not isinstance(row, Problem)]
    if all(list(row) == ["image"] and isinstance(row["image"], Stored) for row in images):
        paths = [row["image"].member.file.split("/")[:-1] for row in images]
        # The first level at which the folders differ, other than by split.
        for names in zip(*paths, strict=False):
            if len(set(names)) > 1 and not are_splits_of_one_corpus(set(names)):
                classes = class_names(set(names))
                for row, name in zip(images, names, strict=True):
                    row["label"] = classes[name]
                break
    return listed


def is_unlabelled(shards: Shards, label: Role, config: DataConfig) -> bool:
    """Whether it has a column of classes that is empty, as the test set of a benchmark may."""
    for row in image_rows(shards, label, config):
        values = {} if isinstance(row, Problem) else row[1]
        if not (columns := label.among(values)) or values[columns[0]] is not None:
            return False
    return True


def has_plain_corpus(folder: Path) -> bool:
    """IDX files, or a table beside images. Beside shards alone, a table only describes them."""
    if any(folder.glob("[!.]*images?idx3*")):
        return True
    for place in [folder, *filter(Path.is_dir, folders.visible(folder))]:
        if folders.metadata_in(place) and any(map(folders.is_image, place.glob("**/*"))):
            return True
    return False
