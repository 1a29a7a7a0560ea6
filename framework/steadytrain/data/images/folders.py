"""Folders of images: by class, as kohya names them, flat, or with Hugging Face's metadata."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from steadytrain.data.columns import Role, plain_name
from steadytrain.data.config import DataConfig
from steadytrain.data.dataset import split_named
from steadytrain.data.images.files import ListedImage
from steadytrain.data.json_rows import Row
from steadytrain.data.locating import Locator
from steadytrain.data.own_rows import own_rows
from steadytrain.data.problems import Problem, bad_row
from steadytrain.data.tables import by_role, table_rows
from steadytrain.errors import InputError, abridge

log = logging.getLogger(__name__)

ONLY_CLASS = "all"
_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
_SUFFIXES.add(".webp")
_SYSTEM_NAMES = {"__macosx", "desktop.ini", "thumbs.db"}
_KOHYA = re.compile(r"([1-9]\d*)_(.+)")
_FILE = Role(["filename", "image imagepath imagefile path filepath file img"], required=True)
_LABEL_NAMES = ["label labels class classname category", "labelname classid target"]
_CAPTION_NAMES = ["text", "caption", "prompt", "description", "additionalfeature"]


def list_folder(folder: Path) -> list[ListedImage | Problem]:
    files = [file for child in visible(folder) for file in _files(child)]
    images = [file for file in files if is_image(file)]
    if not images:
        raise InputError(f"Found no images in {folder}. Give a folder of images, or an IDX file.")
    in_classes = [file for file in images if file.parent != folder]
    names = {file: file.relative_to(folder).as_posix() for file in in_classes or images}
    classes = _class_names({name.partition("/")[0] for name in names.values() if "/" in name})
    captioned = {file.with_suffix("") for file in names}
    return [
        ListedImage(
            str(file), names[file], str(file), classes.get(names[file].split("/")[0], ONLY_CLASS)
        )
        if file in names
        else Problem(str(file), "stray_file", "it is not an image in a class, and is left out.")
        for file in files
        if file in names or is_image(file) or file.with_suffix("") not in captioned
    ]


def metadata_in(folder: Path) -> Path | None:
    found = [
        file for file in visible(folder) if re.match(r"metadata\.(csv|tsv|json)", file.name.lower())
    ]
    if len(found) > 1:
        raise InputError(f"Give one of these as the data: {abridge(map(str, found))}.")
    return found[0] if found else None


def list_metadata(
    table: Path, split: str, config: DataConfig, label_column: Sequence[str]
) -> Iterator[ListedImage | Problem]:
    label = Role(_LABEL_NAMES, "data.label_column", [n for n in label_column if n != "none"])
    roles = {"image": _FILE, "label": label}
    rows = table_rows(table, roles)
    if rows is None:
        raise InputError(f"{table} is not an IDX file, or a table with a column named file_name.")
    if (first := next(rows, None)) is None:
        raise InputError(f"{table} lists no images.")
    if list(label_column) == ["none"] or not _has_labels(first, label):
        del roles["label"]
    listed = list(by_role(chain([first], rows), roles | {"split": Role(["split"])}))
    marks = [None if isinstance(row, Problem) else _split_of(row[1]) for row in listed]
    is_split, locator = len(set(marks) - {None}) > 1, Locator([table.parent], config)
    if is_split:
        log.info("%s: %d of %d rows are for %s", table, marks.count(split), len(marks), split)
    for row, mark in zip(listed, marks, strict=True):
        if isinstance(row, Problem):
            yield row
        elif not is_split or mark in (None, split):
            yield _listed(*row, locator, "label" in roles)


def list_own(reader: str, path: Path, config: DataConfig) -> Iterator[ListedImage | Problem]:
    example = '{"image": "a.png", "label": "cat"}'
    locator = Locator([path if path.is_dir() else path.parent], config)
    for row in own_rows(reader, path, example):
        if isinstance(row, Problem):
            yield row
        elif isinstance(row[1].get("image"), str):
            yield _listed(*row, locator, "label" in row[1])
        else:
            yield bad_row(row[0], f"yield the path of an image file, as in {example}.")


def visible(folder: Path) -> list[Path]:
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    return [
        c for c in children if not c.name.startswith(".") and c.name.lower() not in _SYSTEM_NAMES
    ]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _class_names(folders: set[str]) -> dict[str, str]:
    matches = [_KOHYA.fullmatch(folder) for folder in folders]
    if not all(matches):
        return {folder: folder for folder in folders}
    if len({match[1] for match in matches if match}) > 1:
        log.info("The numbers before the class names repeat nothing: an epoch has each image once.")
    return {match[0]: match[2] for match in matches if match}


def _has_labels(first: Row | Problem, label: Role) -> bool:
    if isinstance(first, Problem) or label.chosen or label.among(first[1]):
        return True
    source, values = first
    known = [*_FILE.among(values), *(c for c in values if plain_name(c) in ("split", "id", ""))]
    others = [column for column in values if column not in known]
    if any(plain_name(column) not in _CAPTION_NAMES for column in others):
        raise InputError(
            f"{source}: no column is named as a class. Set data.label_column to one of: "
            f"{abridge(others, 20)}, or to none to train without classes."
        )
    log.info("%s has no classes, so training is unconditional. See data.label_column.", source)
    return False


def _split_of(values: dict[str, object]) -> str | None:
    folder = str(values["image"]).replace("\\", "/").partition("/")[0]
    return split_named(str(values.get("split") or folder))


def _listed(
    source: str, values: dict[str, object], locator: Locator, has_labels: bool
) -> ListedImage | Problem:
    written, label = str(values["image"]).strip(), values.get("label") if has_labels else ONLY_CLASS
    if not isinstance(label, str | int) or not str(label).strip(". "):
        return bad_row(source, "the row has no class. Add one as text or a whole number.")
    if not (found := locator.find(written)):
        return Problem(source, "missing", locator.explain(written, "image"), refuses=True)
    name = re.sub(r"[/\\\0]", "_", str(label).strip())  # samples go into a folder of this name
    return ListedImage(source, written.replace("\\", "/"), found[0], name)


def _files(path: Path) -> list[Path]:
    if path.is_symlink() and any(path.resolve() == parent.resolve() for parent in path.parents):
        return [path]  # a link that loops is reported like any stray file
    return [file for child in visible(path) for file in _files(child)] if path.is_dir() else [path]
