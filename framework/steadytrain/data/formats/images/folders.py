"""List the images of a folder or a table. The text of each is a class here, or else a caption."""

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
from steadytrain.data.formats.images.tool_layouts import KOHYA_NAME, is_companion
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
FILE_COLUMN = Role(["filename", "image imagepath imagefile path filepath file img"], required=True)
_LABEL_NAMES = ["label labels class classname category", "labelname classid target cls"]
_CAPTION_WORDS = re.compile(r"\b(text|txt|caption|prompt|description|alt|additional feature)s?\b")
_CAPTION_SUFFIXES = {".txt", ".caption", ".captions", ".json", ".tags"}
_UNUSED = "is not used: the model learns from classes, not captions."

Found = Iterator[tuple[ListedImage, dict[str, Any]] | Problem]


class Table:
    """A metadata file, shards, or what `data.reader` yields for a path."""

    def __init__(self, path: Path, roles: dict[str, Role], config: DataConfig) -> None:
        """`roles` has the column of the "image", and that of its "label" or "caption"."""
        self.path, self.roles, self._config = path, roles, config
        self.folder = path if path.is_dir() else path.parent
        self._locator = Locator([self.folder], config, sorted(SUFFIXES))

    def rows(self, reader: str | None) -> Iterable[Row | Problem]:
        if reader:
            example = f'{{"image": "a.png", "{list(self.roles)[-1]}": "cat"}}'
            fix = f"yield the path of an image file, as in {example}."
            return (
                row
                if isinstance(row, Problem) or isinstance(row[1].get("image"), str)
                else bad_row(row[0], fix)
                for row in own_rows(reader, self.path, example)
            )
        if (rows := table_rows(self.path, self.roles, self._locator)) is None:
            raise InputError(
                f"{self.path} is not a folder of images, or a table with a column named file_name."
            )
        return rows

    def images(self, rows: Iterable[Row | Problem], split: SplitName, problems: Problems) -> Found:
        """The images of one split, each with its row's values by role."""
        tally, marked = SplitTally(self.path), []
        for row in with_layouts(rows, self._config.ignore_columns, self._layout):
            if isinstance(row, Problem):
                yield row
                continue
            source, values, (columns, split_column) = row
            by_role = {role: values[column] for role, column in columns.items()}
            for role, column in columns.items():  # tags are the parts of one text
                if isinstance(tags := values[column], list) and plain_name(column) == "tags":
                    by_role[role] = ", ".join(map(str, tags))
            image = by_role["image"]
            path = image.member.file if isinstance(image, Stored) else str(image)
            marked.append((tally.add(source, mark_of(values, split_column, path)), source, by_role))
        kinds = tally.kinds_for(split, problems)
        for source, by_role in (row[1:] for row in marked if row[0] in kinds):
            if isinstance(image := by_role["image"], Stored):
                yield ListedImage(source, image.member.id, image.member.path, "", 1, image), by_role
            elif found := self._locator.find(written := str(image).strip()):
                yield ListedImage(source, written.replace("\\", "/"), found[0], ""), by_role
            else:
                reason = self._locator.explain(written, "image")
                yield Problem(source, "missing", reason, refuses=True)

    def _layout(
        self, source: str, values: dict[str, list[Any]]
    ) -> tuple[dict[str, str], SplitColumn | None]:
        lists = [n for role in self.roles.values() if role.takes_lists for n in role.among(values)]
        columns = assign(list(dict.fromkeys([*plain_columns(values), *lists])), self.roles, source)
        others = {name: column for name, column in values.items() if name not in columns.values()}
        return columns, find_split_column(others)


def files_below(folder: Path, stops_at_tables: bool = False) -> Iterator[Path]:
    """A metadata file may stand for all of its folder. A link that loops counts as a file."""
    if stops_at_tables and (table := metadata_in(folder)):
        yield table
        return
    for child in visible(folder):
        loops = child.is_symlink() and child.resolve() in map(Path.resolve, child.parents)
        yield from files_below(child, stops_at_tables) if child.is_dir() and not loops else [child]


def list_folder(folder: Path, class_names: "ClassNames") -> list[ListedImage | Problem]:
    files = list(files_below(folder))
    images = [file for file in files if is_image(file) and not is_companion(file)]
    # kohya reads nothing below the images of a folder such as 10_dog, where it keeps masks.
    subsets = {f.parent for f in images if f.parent != folder and _kohyas_class(f.parent.name)}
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
    if len(found := list(filter(is_metadata, visible(folder)))) > 1:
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
    listing = Table(table, {"image": FILE_COLUMN, "label": label}, config)
    if not (listed := list(rows or listing.rows(None))):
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
        del listing.roles["label"]
    found = listing.images(listed, split, problems)
    return _with_captions_named(_labelled(found, is_required="label" in listing.roles))


def list_own(
    reader: str, path: Path, split: SplitName, config: DataConfig, problems: Problems
) -> Iterator[ListedImage | Problem]:
    """A reader can give a class to some rows and not to others."""
    listing = Table(path, {"image": Role(["image"]), "label": Role(["label"])}, config)
    return _labelled(listing.images(listing.rows(reader), split, problems), is_required=False)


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


def is_metadata(path: Path) -> bool:
    return bool(re.match(r"metadata\.(csv|tsv|json)", path.name.lower()))


class ClassNames:
    """For one split. kohya's `10_dog` is the class `dog`, unless that would merge two folders."""

    def __init__(self, known: Collection[str] = ()) -> None:
        """The classes of the training data, if they are `known`, decide."""
        self._known, self._folder_of = known, dict[str, str]()

    def __call__(self, folders: set[str]) -> dict[str, str]:
        short = {folder: name for folder in folders if (name := _kohyas_class(folder))}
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


def _labelled(found: Found, is_required: bool) -> Iterator[ListedImage | Problem]:
    for row in found:
        if isinstance(row, Problem):
            yield row
            continue
        image, label = row[0], row[1].get("label", None if is_required else ONLY_CLASS)
        if isinstance(label, str | int) and str(label).strip(". "):
            # Samples go into a folder of this name.
            yield image._replace(label=re.sub(r"[/\\\0]", "_", str(label).strip()))
        else:
            yield bad_row(image.source, "the row has no class. Add one as text or a whole number.")


def _kohyas_class(folder: str) -> str | None:
    """A leading zero, as in 0_dog or 01_cat, shows that the numbers are not repeats."""
    return None if folder.startswith("0") else (name := KOHYA_NAME.fullmatch(folder)) and name[2]
