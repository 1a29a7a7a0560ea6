"""Encodings, splits, times and broken rows: a table is read right, or its fault is named."""

import csv
import json
import tracemalloc

import numpy as np
import pytest
import soundfile
from PIL import Image

from steadytrain import InputError
from steadytrain._util.text import whole_text
from steadytrain.data import ImageDataConfig, SpeechDataConfig, read_images, read_speech


@pytest.fixture
def table(tmp_path):
    for name in "abc":
        soundfile.write(tmp_path / f"{name}.wav", np.sin(np.arange(32_000)) / 2, 16_000)

    def read(text, split="train", saved_as="utf-8", name="m.csv", **keys):
        (tmp_path / name).write_bytes(text.encode(saved_as))
        return list(read_speech(tmp_path / name, split, config=SpeechDataConfig(**keys)))

    return read


def rows(column, values):
    return f"audio,text,{column}\n" + "".join(f"a.wav,{n},{v}\n" for n, v in enumerate(values))


def texts(utterances):
    return "|".join(utterance.text for utterance in utterances)


SPEECH = {
    "cp1251": "привет мир|как дела",
    "cp1250": "příliš žluťoučký kůň|děkuji",
    "cp1254": "teşekkür ederim|günaydın",  # noqa: RUF001
    "cp1252": "le café est très chaud|schöne Grüße",
    "cp1253": "καλημέρα κόσμε|ευχαριστώ",
    "koi8-r": "привет мир|как дела",
    "gbk": "今天天气很好|我们去公园",
    "big5": "今天天氣很好|我們去公園",
    "shift_jis": "今日はいい天気です|ありがとう",
    "iso2022-jp": "今日はいい天気です|ありがとう",
    "euc-kr": "안녕하세요|감사합니다",
    "utf-8": "привет|café",
    "utf-16-le": "привет|café",
    "utf-32": "привет|café",
}


@pytest.mark.parametrize("encoding", SPEECH)
def test_each_encoding_is_read_and_named_unless_it_is_unicode(table, caplog, encoding):
    listing = "audio,text\n" + "".join(f"a.wav,{text}\n" for text in SPEECH[encoding].split("|"))
    assert texts(table(listing, saved_as=encoding)) == SPEECH[encoding]
    assert (SPEECH[encoding].split("|")[1].split()[0] in caplog.text) == ("utf" not in encoding)
    assert ("m.csv is read as" in caplog.text) == ("utf" not in encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_only_accent_far_down_or_in_yaml(table, tmp_path, encoding):
    listing = "audio,text\n" + f"a.wav,{'one two ' * 100}\n" * 400 + "a.wav,café\n"
    assert table(listing, saved_as=encoding)[-1].text == "café"
    (tmp_path / "a.yaml").write_bytes("name: Müller café\n".encode(encoding))
    assert whole_text(tmp_path / "a.yaml") == "name: Müller café\n"


def test_the_key_takes_the_place_of_detection_and_check_shows_its_words(table, cli):
    listing = "audio,text\na.wav,ačiū\nb.wav,ąžuolas\n"
    assert texts(table(listing, saved_as="iso8859-4", encoding="latin4")) == "ačiū|ąžuolas"
    check = ["check", "recipe=asr_ctc", "data.train=m.csv"]
    assert "read as iso8859-4: a.wav,ačiū b.wav,ąžuolas" in cli(*check, "data.encoding=latin4").out
    assert (
        "ačiū" in json.loads(cli(*check, "data.encoding=latin4", "--json").out)["train"]["notes"][0]
    )
    assert "m.csv:2: this is not utf-8 text" in cli(*check, "data.encoding=utf8").err
    assert "data.encoding=base64 is not valid" in cli(*check, "data.encoding=base64").err


@pytest.mark.parametrize(
    ("column", "values", "train", "valid", "test"),
    [
        ("split", ["train", "eval"], "0", "1", "1"),
        ("split", ["train", "eval", "dev"], "0", "2", "1"),
        (
            "Split",
            ["train-clean-100", "test-clean", "train-other-500", "dev-other"],
            "0|2",
            "3",
            "1",
        ),
        ("subset", ["Testing", " TRAIN ", "val"], "1", "2", "0"),
        ("Usage", ["Training", "PublicTest", "validated_dev"], "0", "2", "1"),
        ("Menge", ["test", "train", "valid"], "1", "2", "0"),
        ("group", ["Train set", "Test set", "Dev set"], "0", "2", "1"),
        ("official_split", ["test", "train", "dev"], "1", "2", "0"),
        ("subset", ["clean", "other"], "0|1", "0|1", "0|1"),
        ("topic", ["train", "bus", "train"], "0|1|2", "0|1|2", "0|1|2"),
        ("notes", ["a train passes", "mic test"], "0|1", "0|1", "0|1"),
        ("locale", ["tr", "tt"], "0|1", "0|1", "0|1"),
        ("split", ["", ""], "0|1", "0|1", "0|1"),
    ],
)
def test_splits(table, column, values, train, valid, test):
    found = [texts(table(rows(column, values), split)) for split in ("train", "valid", "test")]
    assert found == [train, valid, test]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("split", ["train", "holdout"]),
        ("split", ["train", ""]),
        ("split", ["train", "not_train"]),
        ("split", ["train", "train_dev"]),
        ("split", ["1", "2"]),
        ("split", ["blind", "blind"]),
        ("set", ["extra", "train"]),
        ("set", ["tr", "tt"]),
        ("split_v2", ["0", "1"]),
        ("group", ["holdout", "train"]),
        ("is_test", ["False", "True"]),
        ("is_test", ["nein", "ja"]),
        ("is_training_clip", ["1", "0"]),
        ("validation", ["", "x"]),
    ],
)
def test_a_value_that_is_not_understood_never_means_train(table, column, values):
    with pytest.raises(InputError, match=rf"m.csv:\d: .* data.ignore_columns={column}"):
        table(rows(column, values))
    assert texts(table(rows(column, values), ignore_columns=column)) == "0|1"
    if "train" in values:
        assert texts(table(rows(column, values), skip_bad_samples=True)) == str(
            values.index("train")
        )


def test_a_doubtful_column_is_named(table, caplog):
    assert texts(table(rows("fold", [1, 2]))) == "0|1"
    assert "The column fold" in caplog.text
    with pytest.raises(InputError, match="no usable valid"):
        table(rows("split", ["train", "test"]), "valid")
    assert "by the column split, 0 of 2 rows are for valid" in caplog.text


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        ("start_sec,end_sec", "0.5,1.25"),
        ("start_ms,end_ms", "500,1250"),
        ("Start (sec),End (sec)", "0.5,1.25"),
        ("start_time,stop_time", "0.5,1.25"),
        ("startTimeMs,durationMs", "500,750"),
        ("segment_start,segment_end", "00:00:00.5,00:00:01.25"),
        ("onset,offset", "0.5,1.25"),
        ("from,to", "0.5,1.25"),
        ("start_ms,length_ms", "500,750"),
        ("start_sample,num_samples", "8000,12000"),
        ("start_sample,end_sample,duration", "8000,20000,0.75"),
        ("start_sample,end_sample,start_s,end_s", "1,2,0.5,1.25"),
        ("offset_sec,dur,start_date", "0.5,0.75,2024-01-02"),
    ],
)
def test_times(table, columns, values):
    (utterance,) = table(rows(columns, [values]))
    assert (utterance.clip.offset, utterance.clip.duration) == pytest.approx((0.5, 0.75))


@pytest.mark.parametrize(
    ("columns", "values", "message"),
    [
        ("start_frame,end_frame", "50,125", "start_frame and end_frame"),
        ("vad_begin,vad_end", "0.5,1", "vad_begin and vad_end"),
        ("timestamp", "0.5-1.25", "what times timestamp"),
        ("stime,etime", "0.5,1", "stime and etime"),
        ("time_in,time_out", "00:00:00:12,00:00:01:00", "time_in and time_out"),
        ("start,length", "0.5,1", "times length"),
        ("beg,end", "0.5,1", "times beg"),
        ("chunk_start", "0.5", "times chunk_start"),
        ("start_min,start_sec,end_min,end_sec", "0,0.5,0,1", "two parts of one time"),
        ("start_ms,end", "500,1250", "different units"),
        ("start_ms,end_ms", '500,"1,250"', "two ways"),
    ],
)
def test_times_that_cannot_be_read_are_named(table, columns, values, message):
    with pytest.raises(InputError, match=message):
        table(rows(columns, [values]))
    assert table(rows(columns, [values]), ignore_columns=columns.split(","))[0].clip.duration == 2


def test_times_under_any_name_are_noticed_by_how_they_cut_a_recording(table):
    with pytest.raises(InputError, match=r"'data.ignore_columns=\[Anfang,Ende\]'"):
        table(rows("Anfang,Ende", ["0,1", "1,1.5"]))
    assert len(table(rows("rater,year", ["1,2020", "2,2020"]))) == 2


@pytest.mark.parametrize(
    ("columns", "values"),
    [("start_date,end_date", "20240101,20240102"), ("length,num_samples", "11,32000")],
)
def test_columns_that_are_no_times(table, columns, values):
    assert table(rows(columns, [values]))[0].clip.duration == 2


def test_times_inside_json_values(table):
    def read(**row):
        return table(json.dumps({"audio": "a.wav", "text": "a"} | row), name="m.jsonl")[0].clip

    clip = read(audio={"path": "a.wav", "start": 0.5, "end": 1.25})
    assert (clip.offset, clip.duration) == (0.5, 0.75)
    for row, name in [
        ({"start": {"seconds": 1}}, "start"),
        ({"offsets": {"from": 500, "to": 1250}}, "offsets"),
        ({"audio": {"path": "a.wav", "start_frame": 50}}, "start_frame"),
    ]:
        with pytest.raises(InputError, match=name):
            read(**row)


@pytest.mark.parametrize("delimiter", "\t,")
def test_stray_quotes_join_no_rows_whatever_the_file_names(table, delimiter):
    listing = 'path,text\na,"open\nb,plain\nc,closed"\n'.replace(",", delimiter)
    assert texts(table(listing)) == '"open|plain|closed"'


@pytest.mark.parametrize(
    ("cells", "text"),
    [
        ('"x, y","Hi" she said', '"Hi" she said'),
        ('5" nail,"one, ""two"""', 'one, "two"'),
        ('x, "one, two" ', "one, two"),
    ],
)
def test_quoted_cells_are_read_beside_a_stray_quote_or_space(table, cells, text):
    assert texts(table(f"audio,note,text\na.wav,{cells}\nb.wav,,next\n")) == f"{text}|next"


def test_a_cell_over_the_limit_of_csv_is_read_and_the_limit_stays(table):
    limit = csv.field_size_limit()
    assert texts(table(f'audio,note,text\na.wav,"{"x," * limit}",one\n')) == "one"
    assert csv.field_size_limit() == limit


def test_a_comment_above_json_is_named(table):
    with pytest.raises(InputError, match=r"m.jsonl does not start with a JSON object"):
        table('// exported\n{"audio": "a.wav", "text": "one"}\n', name="m.jsonl")


def test_a_short_row(table, caplog):
    with pytest.raises(InputError, match=r"m.csv:3: the row has 2 of .* none for text"):
        table("audio\tspeaker\ttext\na.wav\tann\thello\nb.wav\thello\n")
    assert texts(table("audio\ttext\tage\na.wav\thello\nb.wav\tyes\t\n")) == "hello|yes"
    assert "m.csv:2: the row has 2 of" in caplog.text


@pytest.fixture
def pictures(tmp_path):
    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), len(name)).save(tmp_path / name)
        return tmp_path

    return write


def test_splits_of_images(pictures):
    folder = pictures("seg_train/cat/a.png", "seg_test/cat/b.png")
    assert read_images(folder, "train").ids == ["cat/a.png"]
    listing = "file_name,label,split\nseg_train/cat/a.png,кот,train\nseg_test/cat/b.png,кот,eval\n"
    (folder / "metadata.csv").write_bytes(listing.encode("cp866"))
    config = ImageDataConfig(encoding="cp866")
    assert read_images(str(folder), "train", config=config).labels == ["кот"]
    (folder / "metadata.csv").write_text(listing.replace("eval", "other"))
    with pytest.raises(InputError, match="'other' in the column split"):
        read_images(folder, "train")


def test_folders_that_are_splits_and_folders_that_are_classes(pictures):
    folder = pictures(
        *(f"intel/seg_{name}/cat/{name}.png" for name in ("train", "test", "pred")),
        *(f"kaldi/{name}/{name}.png" for name in ("train", "eval")),
        *(f"things/{name}/a.png" for name in ("freight_train", "test_tube")),
    )
    assert read_images(folder / "intel", "train").ids == ["cat/train.png"]
    assert read_images(folder / "kaldi", "test").ids == ["eval.png"]
    assert read_images(folder / "things", "train").labels == ["freight_train", "test_tube"]


def test_splits_by_the_folders_in_metadata(pictures):
    def read(*folders, column="label"):
        folder = pictures(*(f"{name}/a.png" for name in folders))
        listed = "".join(f"{name}/a.png,{name}\n" for name in folders)
        (folder / "metadata.csv").write_text(f"file_name,{column}\n{listed}")
        return len(read_images(folder, "train").ids)

    assert read("images/train", "images/test") == 1
    assert read("train", "test_tube", "cat") == 3
    with pytest.raises(InputError, match="the folder 'holdout'"):
        read("train", "holdout")
    for column, folders in [("vehicle", ["train", "bus"]), ("stage", ["egg", "larva"])]:
        with pytest.raises(InputError, match=f"data.label_column to one of: {column}"):
            read(*folders, column=column)


def test_captions_are_named_as_unused(pictures, cli, caplog):
    folder = pictures("in/cat/a.png", "in/cat/b.png") / "in"
    (folder / "cat/a.txt").write_text("a cat on a mat")
    assert "unused_caption: 1" in cli("check", "recipe=dit", "data.train=in").out
    (folder / "metadata.jsonl").write_text(
        '{"file_name": "cat/a.png"}\n{"file_name": "cat/b.png", "blip_caption": "a cat"}\n'
    )
    read_images(folder, "train")
    assert "the column blip_caption is not used" in caplog.text
    assert "cat/a.txt" in caplog.text


def test_a_mixed_or_ambiguous_file_is_refused_with_its_line(table, tmp_path):
    mixed = "audio,text\na.wav,naïve\n".encode() + "b.wav,café crème\n".encode("cp1252")
    (tmp_path / "m.csv").write_bytes(mixed)
    with pytest.raises(InputError, match=r"m\.csv:2: this line is UTF-8, and .*data\.encoding"):
        read_speech(tmp_path / "m.csv", "train")
    with pytest.raises(InputError, match=r"m\.csv:3: .*data\.encoding"):
        table("audio,text\na.wav,no\nb.wav,я\n", saved_as="cp1251")
    assert texts(table("audio,text\nb.wav,я\n", saved_as="cp1251", encoding="cp1251")) == "я"


def test_a_json_array_over_its_limit_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "m.json").open("wb") as file:
        file.write(b'[\n{"audio": "a.wav", "text": "a"},\n')
        file.truncate(2 * 2**30)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over 1 GiB"):
            read_speech(tmp_path / "m.json", "train")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_blank_transcript_is_refused_unless_it_is_asked_for(table):
    listing = "audio,text\na.wav,one\nb.wav, \n"
    with pytest.raises(InputError, match=r"m\.csv:3: the transcript is empty"):
        table(listing)
    assert texts(table(listing, skip_bad_samples=True)) == "one"
    assert texts(table(listing, blank_transcripts=True)) == "one|"
