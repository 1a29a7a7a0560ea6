"""Captioned images as people save them."""

import json
import tarfile
import unicodedata
from pathlib import Path

import pyarrow.parquet
import pytest
from PIL import Image

from helpers import write_files, write_image
from steadytrain import InputError
from steadytrain.data import CaptionDataConfig, Problems, read_captioned


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path="d", problems=None, **config):
    images = read_captioned(path, "train", True, CaptionDataConfig(**config), problems)
    return dict(zip(images.ids, zip(images.captions, images.repeats, strict=True), strict=True))


def test_text_files_win_over_kohyas_folders():
    for name in (
        "a.png",
        "10_sks dog/b.jpg",
        "10_sks dog/c.png",
        "10_sks dog/more/d.png",
        "0_x/e.png",
    ):
        write_image(f"d/{name}")
    write_files(
        {"d/a.caption": "one,\r\n two\n", "d/10_sks dog/b.jpg.TXT": "b", "d/10_sks dog/c.txt": ""}
    )
    assert read(problems=(problems := Problems())) == {
        "a.png": ("one, two", 1),
        "10_sks dog/b.jpg": ("b", 10),
        "10_sks dog/c.png": ("sks dog", 10),
    }
    assert problems.counts == {"no_repeats": 1, "not_trained_on": 1}
    assert read("d/10_sks dog")["c.png"] == ("sks dog", 10)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_caption_is_the_same_in_any_encoding(encoding):
    caption = "un café très animé à côté de la forêt, l'été dernier"
    write_image(unicodedata.normalize("NFD", "d/café.png"))
    Path("d/café.txt").write_text(caption + "\r\n", encoding)
    assert list(read().values()) == [(caption, 1)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "metadata.jsonl",
            '{"file_name": "a.png", "text": "x, y"}\n{"file_name": "b.png", "text": null}',
        ),
        ("metadata.csv", 'image;Prompt\na.png;"x, y"\nb.png;\n'),
        (
            "metadata.json",
            json.dumps({"a": {"caption": "x, y", "tags": "z"}, "b": {"caption": ""}}),
        ),
    ],
)
def test_metadata_gives_captions_and_text_files_fill_its_gaps(name, text):
    write_image("d/a.png"), write_image("d/b.png")
    write_files({f"d/{name}": text, "d/a.txt": "not this", "d/b.txt": "beside"})
    assert [caption for caption, _ in read().values()] == ["x, y", "beside"]


def test_missing_captions_are_named_and_none_at_all_is_refused():
    write_image("d/a.png"), write_image("d/b.png")
    with pytest.raises(InputError, match=r"data\.default_caption"):
        read()
    assert read(default_caption="sks")["b.png"] == ("sks", 1)
    write_files({"d/a.txt": "x", "d/a.caption": "y", "d/orphan.txt": "z"})
    assert read(problems=(problems := Problems())) == {"a.png": ("x", 1), "b.png": ("", 1)}
    assert {problem.kind: Path(problem.source).name for problem in problems.listed} == {
        "unused_caption": "a.caption",
        "missing_caption": "b.png",
        "stray_file": "orphan.txt",
    }


def test_limits():
    write_image("d/a.png"), write_files({"d/a.txt": "x" * 100_001})
    with pytest.raises(InputError, match=r"a\.txt has over 100,000 bytes"):
        read(default_caption="x")
    write_image("e/2024_holiday/a.png")
    with pytest.raises(InputError, match="Rename it, as in 1_holiday"):
        read("e")


def test_sizes_are_those_of_the_upright_image():
    (exif := Image.Exif())[0x0112] = 6
    write_files({"d/a.txt": "x"})
    Image.new("RGB", (30, 10)).save("d/a.jpg", exif=exif)
    images = read_captioned("d", "train")
    assert images.sizes == [images.picture(0).size] == [(10, 30)]


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1252", ["a café in Paris", "naïve art", "£5 note", "Zoë", "à la carte", "piña colada"]),
        ("cp1251", ["я", "красная машина на улице", "дом на реке", "он"]),
    ],
)
def test_short_captions_are_decoded_together(encoding, texts):
    for number, text in enumerate([*texts, "Łódź"]):
        write_image(f"d/{number % 2}/{number}.png")
        saved_as = encoding if text in texts else "utf-8"
        Path(f"d/{number % 2}/{number}.txt").write_bytes(text.encode(saved_as))
    assert {caption for caption, _ in read().values()} == {*texts, "Łódź"}


@pytest.mark.parametrize(
    ("used", "others"),
    [
        (
            {"10_sks dog/a.png": 10},
            [
                "10_sks dog/a-masklabel.png",
                *(f"10_sks dog/{f}/a.png" for f in ("mask", "b", "_controls")),
            ],
        ),
        (
            {"img/10_sks dog/a.png": 10, "img/2_cat/a.png": 2},
            ["reg/1_dog/a.png", "model/sample/a_01.png", "cover.png", "img/old/b.png"],
        ),
        (
            {"a.png": 1, "more/b.png": 1, "masks/venetian.png": 1},
            [
                "a-condlabel.png",
                "_controls/a.depth.jpg",
                "rejected/c.png",
                "edges/a.png",
                "samples/0.png",
            ],
        ),
        ({"512_px/a.png": 1, "1024_1024/a.avif": 1}, []),
        ({"mask/a.png": 1}, []),
    ],
)
def test_a_folder_is_read_as_the_tool_that_laid_it_out_does(used, others):
    for name in [*used, *others]:
        write_image(f"d/{name}")
    write_files(
        {
            Path("d", name).with_suffix(".txt"): "x"
            for name in [*used, *filter(lambda n: "rejected" in n, others)]
        }
    )
    found = read(problems=(problems := Problems()), default_caption="sks")
    assert found == {name: ("x", repeats) for name, repeats in used.items()}
    assert problems.counts.total() == len(others)


def test_a_number_that_may_be_a_size_is_not_taken_for_repeats():
    write_image("d/512_photos/a.png")
    with pytest.raises(InputError, match="512 repeats of each image"):
        read()


@pytest.mark.parametrize(
    "caption", ["a [trigger] dog", "a {red|blue} dog", "sks ||| a, b", "a;;;b"]
)
def test_other_trainers_syntax_is_refused_unless_it_is_meant_as_text(caption):
    write_image("d/a.png"), write_files({"d/a.txt": caption})
    with pytest.raises(InputError, match=r"a\.png: the caption has .* data\.literal_captions"):
        read()
    assert read(literal_captions=True) == {"a.png": (caption, 1)}


def test_the_lines_of_a_caption_file_need_a_meaning():
    write_image("d/a.png"), write_files({"d/a.txt": "a dog\r\n\r\nsks,\n running \n"})
    with pytest.raises(InputError, match=r"a\.txt: it has 2 lines"):
        read()
    for lines, expected in {
        "alternatives": ("a dog", "sks, running"),
        "first": ("a dog",),
        "join": ("a dog sks, running",),
    }.items():
        config = CaptionDataConfig(caption_lines=lines)
        assert read_captioned("d", "train", config=config).alternatives == [expected]


@pytest.mark.parametrize("name", ["d/metadata.jsonl", "a.parquet", "a.tar"])
@pytest.mark.parametrize(("column", "expected"), [("caption", ("a", "b")), ("tags", ("a, b",))])
def test_a_column_may_hold_lists(name, column, expected):
    write_image("d/a.png")
    row, content = {column: ["a", "b"]}, Path("d/a.png").read_bytes()
    write_files(
        {"d/metadata.jsonl": json.dumps(row | {"file_name": "a.png"}), "a.json": json.dumps(row)}
    )
    table = pyarrow.Table.from_pylist([row | {"image": {"bytes": content, "path": "a.png"}}])
    pyarrow.parquet.write_table(table, "a.parquet")
    with tarfile.open("a.tar", "w") as tar:
        tar.add("d/a.png", "a.png"), tar.add("a.json")
    assert read_captioned(name, "train").alternatives == [expected]
