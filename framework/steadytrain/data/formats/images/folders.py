"""Folders of images: by class, as kohya names them, flat, or with Hugging Face's metadata."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from steadytrain.batching.config import DataConfig
from steadytrain.batching.dataset import SplitName
from steadytrain.batching.problems import Problem, Problems, bad_row
from steadytrain.data.formats.images.tool_layouts import is_companion
from steadytrain.data.formats.locating import Locator
from steadytrain.data.formats.shards.members import Stored
from steadytrain.data.formats.tables.columns import Role, assign, plain_name, words_in
from steadytrain.data.formats.tables.json_rows import Row
from steadytrain.data.formats.tables.reading import (
    own_rows,
    plain_columns,
    table_rows,
    with_layouts,
)
from steadytrain.data.formats.tables.split_columns import (
    SplitColumn,
    SplitTally,
    find_split_column,
    mark_of,
)
from steadytrain.data.images.files import ListedImage
from steadytrain.errors import InputError, abridge

log = logging.getLogger(__name__)

ONLY_CLASS = "all"
SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
SUFFIXES |= {".avif", ".webp"}
_SYSTEM_NAMES = {"__macosx", "desktop.ini", "thumbs.db"}
_KOHYA = re.compile(r"([1-9]\d*)_(.+)")
FILE_COLUMN = Role(["filename", "image imagepath imagefile path filepath file img"], required=True)
_LABEL_NAMES = ["label labels class classname category", "labelname classid target cls"]
_CAPTION_WORDS = re.compile(r"\b(text|txt|caption|prompt|description|alt|additional feature)s?\b")
_CAPTION_SUFFIXES = {".txt", ".caption", ".captions", ".json", ".tags"}
_UNUSED = "is not used: the model learns from classes, not captions."


def list_folder(folder: Path, class_names: "ClassNames") -> list[ListedImage | Problem]:
    files = [file for child in visible(folder) for file in _files(child)]
    images = [file for file in files if is_image(file) and not is_companion(file)]
    # kohya reads nothing below the images of a folder such as 10_dog, where it keeps masks.
    subsets = {f.parent for f in images if f.parent != folder and _KOHYA.fullmatch(f.parent.name)}
    images = (
        [file for file in images if subsets.isdisjoint(file.parents[1:])] if subsets else images
    )
    if not images:
        raise InputError(
            f"Found no images in {folder}. Give a folder of images, shards or an IDX file."
        )
    in_classes = [file for file in images if file.parent != folder]
    names = {file: file.relative_to(folder).as_posix() for file in in_classes or images}
    classes = class_names({name.partition("/")[0] for name in names.values() if "/" in name})
    stems = {file.with_suffix("") for file in names}

    def listed(file: Path) -> ListedImage | Problem:
        if file in names:
            label = classes.get(names[file].split("/")[0], ONLY_CLASS)
            return ListedImage(str(file), names[file], str(file), label)
        if file.suffix.lower() in _CAPTION_SUFFIXES and file.with_suffix("") in stems:
            return _unused_caption(file)
        return Problem(
            str(file), "stray_file", "it is not an image in a class folder, and is skipped."
        )

    return list(map(listed, files))


def metadata_in(folder: Path) -> Path | None:
    found = [
        file for file in visible(folder) if re.match(r"metadata\.(csv|tsv|json)", file.name.lower())
    ]
    if len(found) > 1:
        raise InputError(f"Give one of these as the data: {abridge(map(str, found))}.")
    return found[0] if found else None


def label_role(label_column: Sequence[str]) -> Role:
    return Role(_LABEL_NAMES, "data.label_column", [n for n in label_column if n != "none"])


def list_metadata(
    table: Path,
    split: SplitName,
    config: DataConfig,
    label_column: Sequence[str],
    problems: Problems,
    rows: Iterable[Row | Problem] | None = None,
) -> Iterator[ListedImage | Problem]:
    """`rows` are given for shards, of which `table` is the first."""
    label = label_role(label_column)
    roles, locator = {"image": FILE_COLUMN, "label": label}, Locator([table.parent], config)
    if (rows := rows or table_rows(table, roles, locator)) is None:
        raise InputError(f"{table} is not an IDX file, or a table with a column named file_name.")
    if not (listed := list(rows)):
        raise InputError(f"{table} lists no images.")
    source, columns = "", defaultdict(list)
    for place, values in (row for row in listed if not isinstance(row, Problem)):
        source = source or place
        for name, value in values.items():
            columns[name].append(value)
    captions = [name for name in columns if _is_caption(name) and not label.among([name])]
    if captions:
        problems.add(Problem(source, "unused_caption", f"the column {captions[0]} {_UNUSED}"))
    is_unlabelled = list(label_column) == ["none"]
    if is_unlabelled or (columns and not _has_labels(source, columns, label, config)):
        del roles["label"]
    return _with_captions_named(_of_split(listed, roles, table, split, config, locator, problems))


def list_own(
    reader: str, path: Path, split: SplitName, config: DataConfig, problems: Problems
) -> Iterator[ListedImage | Problem]:
    rows = own_images(reader, path, '"label": "cat"')
    locator = Locator([path if path.is_dir() else path.parent], config)
    roles = {"image": Role(["image"]), "label": Role(["label"])}
    return _of_split(rows, roles, path, split, config, locator, problems)


def own_images(reader: str, path: Path, other_field: str) -> Iterator[Row | Problem]:
    example = f'{{"image": "a.png", {other_field}}}'
    for row in own_rows(reader, path, example):
        is_fine = isinstance(row, Problem) or isinstance(row[1].get("image"), str)
        yield (
            row
            if is_fine
            else bad_row(row[0], f"yield the path of an image file, as in {example}.")
        )


def is_loop(path: Path) -> bool:
    return path.is_symlink() and any(path.resolve() == parent.resolve() for parent in path.parents)


def visible(folder: Path) -> list[Path]:
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    return [
        c for c in children if not c.name.startswith(".") and c.name.lower() not in _SYSTEM_NAMES
    ]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


class ClassNames:
    """For one split. kohya's `10_dog` is the class `dog`, unless that would merge two folders."""

    def __init__(self, known: Collection[str] = ()) -> None:
        """The classes of the training data, if they are `known`, decide."""
        self._known, self._folder_of = known, dict[str, str]()

    def __call__(self, folders: set[str]) -> dict[str, str]:
        short = {match[0]: match[2] for match in map(_KOHYA.fullmatch, folders) if match}
        if self._known:
            return {f: short[f] if short.get(f) in self._known else f for f in folders} | {
                folder: folder for folder in folders if folder in self._known
            }
        merges = any(self._folder_of.setdefault(n, f) != f for f, n in sorted(short.items()))
        if merges or len(short) < len(folders):
            return {folder: folder for folder in folders}
        if len({folder.partition("_")[0] for folder in folders}) > 1:
            log.info(
                "Repeat counts in folder names are ignored: each image is used once per epoch."
            )
        return short


def _is_caption(column: str) -> bool:
    return bool(_CAPTION_WORDS.search(" ".join(words_in(column))))


def _unused_caption(file: Path) -> Problem:
    return Problem(str(file), "unused_caption", f"this file {_UNUSED}")


def _with_captions_named(rows: Iterable[ListedImage | Problem]) -> Iterator[ListedImage | Problem]:
    for row in rows:
        yield row
        if isinstance(row, ListedImage) and not row.stored:
            beside = (Path(row.path).with_suffix(suffix) for suffix in (".txt", ".caption"))
            yield from map(_unused_caption, filter(os.path.isfile, beside))


def _has_labels(
    source: str, columns: Mapping[str, list[Any]], label: Role, config: DataConfig
) -> bool:
    if label.chosen or label.among(columns):
        return True
    unread = {"id", "", *map(plain_name, config.ignore_columns)}
    known = [*FILE_COLUMN.among(columns), *(name for name in columns if plain_name(name) in unread)]
    others = [name for name in columns if name not in known]
    split = find_split_column({name: columns[name] for name in others})
    if split and split.evidence != "likely name":
        others.remove(split.name)
    if not all(map(_is_caption, others)):
        raise InputError(
            f"{source}: no column looks like a class label. Set data.label_column to one of: "
            f"{abridge(others, 20)}, or to none to train without classes."
        )
    log.info("%s has no classes, so training is unconditional. See data.label_column.", source)
    return False


def _of_split(
    rows: Iterable[Row | Problem],
    roles: Mapping[str, Role],
    table: Path,
    split: SplitName,
    config: DataConfig,
    locator: Locator,
    problems: Problems,
) -> Iterator[ListedImage | Problem]:
    # Only a custom reader can give a class to some rows and not to others.
    has_labels = "label" in roles and roles["label"].key is not None
    for row in rows_of_split(rows, roles, table, split, config, problems):
        if isinstance(row, Problem):
            yield row
        else:
            yield _listed(*row, locator, has_labels or "label" in row[1])


def rows_of_split(
    rows: Iterable[Row | Problem],
    roles: Mapping[str, Role],
    table: Path,
    split: SplitName,
    config: DataConfig,
    problems: Problems,
) -> Iterator[Row | Problem]:
    """With their values by role."""

    def layout_of(
        source: str, values: dict[str, list[Any]]
    ) -> tuple[dict[str, str], SplitColumn | None]:
        lists = [name for role in roles.values() if role.takes_lists for name in role.among(values)]
        columns = assign(list(dict.fromkeys([*plain_columns(values), *lists])), roles, source)
        return columns, find_split_column(
            {k: v for k, v in values.items() if k not in columns.values()}
        )

    tally, marked = SplitTally(table), []
    for row in with_layouts(rows, config.ignore_columns, layout_of):
        if isinstance(row, Problem):
            yield row
            continue
        source, values, (columns, split_column) = row
        by_role = {role: values[column] for role, column in columns.items()}
        for role, column in columns.items():  # tags are the parts of one text, not alternatives
            if isinstance(tags := values[column], list) and plain_name(column) == "tags":
                by_role[role] = ", ".join(map(str, tags))
        image = by_role["image"]
        path = image.member.file if isinstance(image, Stored) else str(image)
        kind = tally.add(source, mark_of(values, split_column, path))
        marked.append((kind, source, by_role))
    kinds = tally.kinds_for(split, problems)
    yield from ((source, by_role) for kind, source, by_role in marked if kind in kinds)


def _listed(
    source: str, values: dict[str, object], locator: Locator, has_labels: bool
) -> ListedImage | Problem:
    written, label = str(values["image"]).strip(), values.get("label") if has_labels else ONLY_CLASS
    if not isinstance(label, str | int) or not str(label).strip(". "):
        return bad_row(source, "the row has no class. Add one as text or a whole number.")
    name = re.sub(r"[/\\\0]", "_", str(label).strip())  # samples go into a folder of this name
    if isinstance(stored := values["image"], Stored):
        return ListedImage(source, stored.member.id, stored.member.path, name, stored=stored)
    if not (found := locator.find(written)):
        return Problem(source, "missing", locator.explain(written, "image"), refuses=True)
    return ListedImage(source, written.replace("\\", "/"), found[0], name)


def _files(path: Path) -> list[Path]:
    if is_loop(path):
        return [path]  # a link that loops is reported like any stray file
    return [file for child in visible(path) for file in _files(child)] if path.is_dir() else [path]
