"""Every layout gives the same utterances, however its files were saved."""

import csv
import functools
import gzip
import io
import json
import shutil
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import lhotse
import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import REPO
from steadytrain import InputError
from steadytrain.data import SpeechDataConfig, TextConfig, read_audio, read_speech

FORMATS = REPO.parent / "shared/data/formats"
AUDIO = np.random.default_rng(0).integers(-9000, 9000, (2, 8000)) / 32768
TEXTS = ["café, one", '"two" it is']


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    for name, samples in {"a b": AUDIO[0], "c": AUDIO[1], "both": AUDIO.ravel()}.items():
        soundfile.write(folder / f"{name}.flac", samples, 16_000)
    soundfile.write(folder / "stereo.sph", AUDIO.T, 16_000, format="NIST")
    return folder


@pytest.fixture
def corpus(tmp_path, audio):
    shutil.copytree(audio, tmp_path / "wavs")
    return tmp_path


def write(folder, files, encode=str.encode):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encode(text))
    return folder / next(iter(files))


def read(path, split="train", **keys):
    return list(read_speech(path, split, config=SpeechDataConfig(**keys)))


def assert_right(utterances):
    assert [utterance.text for utterance in utterances] == TEXTS
    assert np.array_equal([read_audio(u.clip, 16_000).numpy() for u in utterances], AUDIO)


OBJECTS = [{"wav": "wavs/a b.flac", "words": TEXTS[0]}, {"wav": "wavs/c.flac", "words": TEXTS[1]}]
KALDI_TEXT = {"data/train/text": 'u1 café, one\nu2\t"two" it is\n'}
LAYOUTS = {
    "csv": {"m.txt": 'audio,text\nwavs/a b.flac,"café, one"\nwavs/c.flac,"""two"" it is"\n'},
    "spreadsheet": {
        "m.csv": "sep=;\nMy audio; text and all;;\n;;\n File Name ;Duration (s);TRANSCRIPT;\n"
        'wavs\\a b.flac;0,5;"café,\none";\n;;;\nwavs\\c.flac;0,5;"two" it is\n'
    },
    "common voice": {
        "train.tsv": 'path\tx\tsentence\na b.flac\t"\tcafé, one\nc.flac\t\t"two" it is'
    },
    "speechbrain": {
        "m.csv": "ID, start, stop, wav, wrd\n"
        'a, 0, 8000, $data_root/wavs/both.flac, "café, one"\n'
        'b, 8000, 16000, $data_root/wavs/both.flac, """two"" it is"\n'
    },
    "speechbrain json": {
        "m.json": json.dumps(dict(zip("ab", OBJECTS, strict=True)), indent=1).replace(
            "wavs/", "{data_root}/wavs/"
        )
    },
    "keyed on one line": {"m.json": json.dumps(dict(zip("ab", OBJECTS, strict=True)))},
    "array": {"m.csv": json.dumps(OBJECTS, ensure_ascii=False)},
    "wrapped array": {"m.json": json.dumps({"data": OBJECTS}, indent=1)},
    "spread objects": {"m.json": "\n".join(json.dumps(row, indent=1) for row in OBJECTS)},
    "no header": {"m": 'wavs/a b.flac\tcafé, one\nwavs/c.flac\t"two" it is\n'},
    "ljspeech": {"metadata.csv": 'a b|café, 1|café, one\nc|"2" it is|"two" it is\n'},
    "ljspeech from a spreadsheet": {"metadata.csv": 'a b|café, one\n"c|""two"" it is",\n'},
    "fairseq": {
        "train.tsv": "wavs\na b.flac\t8000\nc.flac\t8000\n",
        "train.wrd": "\n".join(TEXTS),
    },
    "fairseq letters": {
        "train.ltr": "".join(" ".join(f"{text} ".replace(" ", "|")) + "\n" for text in TEXTS),
        "train.tsv": "wavs\na b.flac\t8000\nc.flac\t8000\n",
    },
    "fairseq letters, by the manifest": {
        "train.tsv": "wavs\na b.flac\t8000\nc.flac\t8000\n",
        "train.ltr": "".join(" ".join(f"{text} ".replace(" ", "|")) + "\n" for text in TEXTS),
    },
    "fairseq without a root": {
        "train.tsv": "\nwavs/a b.flac\t8000\nwavs/c.flac\t8000\n",
        "train.wrd": "\n".join(TEXTS),
    },
    "kaldi": {"data/train/wav.scp": "u1 wavs/a b.flac\nu2 flac -cds wavs/c.flac|\n", **KALDI_TEXT},
    "kaldi segments": {
        "data/train/wav.scp": "r wavs/both.flac\nunused gone.wav\n",
        "data/train/segments": "u1 r 0 0.5\nu2 r 0.5 -1\n",
        **KALDI_TEXT,
    },
    "kaldi channels": {
        "data/train/wav.scp": "u1 /tools/sph2pipe -f wav -p -c 1 wavs/stereo.sph |\n"
        "u2 sph2pipe -c 2 -f wav wavs/stereo.sph |\n",
        **KALDI_TEXT,
    },
}
SAVINGS = {
    "plain": str.encode,
    "mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "blank rows": lambda text: text.replace("\n", "\n\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_as_people_save_it(corpus, layout, saving):
    listing = write(corpus, LAYOUTS[layout], SAVINGS[saving])
    assert_right(read(listing))
    if listing.suffix:
        assert read(corpus) == read(listing)


def test_a_stray_quote_swallows_no_row(corpus):
    rows = 'audio,text\nc.flac,"open\nc.flac,plain\nc.flac,closed"\n'
    assert [u.text for u in read(write(corpus, {"m.csv": rows}))] == ['"open', "plain", 'closed"']


def test_ljspeech_keeps_a_comma_that_ends_a_sentence(corpus):
    listing = write(corpus, {"m.csv": "c|a, 1,|a, one,,,\nc|b.|b.,,,,,,\n"})
    assert [u.text for u in read(listing)] == ["a, one,", "b."]


def test_ljspeech_with_every_cell_quoted_or_a_closing_bar(corpus):
    listing = write(corpus, {"m.csv": '"c"|"1"|"say ""one"""\nc|"2"|"two"|\n'})
    assert [u.text for u in read(listing)] == ['say "one"', '"two"']


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            "c|It is 4.|allison\nc|No more|allison",
            [("It is 4.", "allison"), ("No more", "allison")],
        ),
        ("c|Go on.|p225\nc|Not yet|p226", [("Go on.", "p225"), ("Not yet", "p226")]),
        ("c|Ann Lee|yes\nc|Ann Lee|no", [("yes", "Ann Lee"), ("no", "Ann Lee")]),
        ("c|7|Go on.\nc|12|Not yet", [("Go on.", "7"), ("Not yet", "12")]),
        ("c|你好。|张三\nc|再见。|张三", [("你好。", "张三"), ("再见。", "张三")]),
        ("c|4 2|four two\nc|1 9|one nine", [("four two", None), ("one nine", None)]),
        (
            'c|"Say ""hi"""\nc|"घर | चल"\nc|a, b',
            [('Say "hi"', None), ("घर | चल", None), ("a, b", None)],
        ),
        ('c|"Go on."|al\nc|"Not yet"|al', [("Go on.", "al"), ("Not yet", "al")]),
        ('c|"Go on."\nc|"No," I said', [('"Go on."', None), ('"No," I said', None)]),
        ("c|yes|ann\nc|no|bob", "either of the last two"),
        ("c|Good day|Guten Morgen, Herr X\nc|Thank you|Danke sehr", "either of the last two"),
        ("c|one\nc|two\nc|घर | चल", r"m\.csv:3: the row has 3 cells"),
    ],
)
def test_a_list_with_bars_gives_the_text_and_the_speaker_or_asks(corpus, rows, expected):
    listing = write(corpus, {"m.csv": rows})
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read(listing)
    else:
        assert [(u.text, u.speaker) for u in read(listing)] == expected


def test_a_language_comes_from_a_column_or_from_kaldis_file(corpus):
    table = write(corpus, {"m.tsv": "path\tsentence\tlocale\nc.flac\ta\tpl\nc.flac\tb\t\n"})
    assert [u.language for u in read(table)] == ["pl", None]
    write(corpus, {"k/wav.scp": "u wavs/c.flac", "k/text": "u a", "k/utt2lang": "u tr"})
    assert read(corpus / "k")[0].language == "tr"


def test_a_blank_line_of_fairseq_is_an_empty_transcript(corpus):
    files = {"a.tsv": "wavs\nc.flac\t1\nc.flac\t1\nc.flac\t1\n", "a.wrd": "one\n\nthree\n"}
    found = read(write(corpus, files), blank_transcripts=True)
    assert [u.text for u in found] == ["one", "", "three"]
    with pytest.raises(InputError, match="line by line"):
        read(write(corpus, files | {"a.wrd": "one\ntwo\n"}))


def test_splits_are_never_merged(corpus):
    for subset in ("train-clean-5", "test-clean"):
        write(corpus, {f"libri/{subset}/1/2/1-2.trans.txt": f"1-2-0 {subset}\n"})
        shutil.copy(corpus / "wavs/c.flac", corpus / f"libri/{subset}/1/2/1-2-0.flac")
    assert [u.text for u in read(corpus / "libri")] == ["train-clean-5"]
    assert [u.text for u in read(corpus / "libri", "test")] == ["test-clean"]
    shutil.copytree(corpus / "libri/train-clean-5", corpus / "libri/train-other")
    with pytest.raises(InputError, match=r"one of these.*train-clean-5.*train-other"):
        read(corpus / "libri")
    table = write(corpus, {"m.csv": "audio,text,split\nc.flac,a,train\nc.flac,b,dev\n"})
    assert [u.text for u in read([table, corpus / "libri/train-other"])] == ["a", "train-clean-5"]


@pytest.mark.parametrize(
    ("files", "message", "fix"),
    [
        (
            {"m.csv": "audio,text,transcript\nc.flac,a,b\n"},
            "m.csv:1: more than one .* data.text_column to one of: text, transcript",
            {"text_column": "Transcript"},
        ),
        (
            {"m.csv": "Ton,Satz\nc.flac,b\n"},
            "no header .* data.audio_column",
            {"audio_column": "ton", "text_column": "satz"},
        ),
        (
            {"m.csv": "audio,text\nC:\\old\\wavs\\c.flac,b\n"},
            "m.csv:2: .* data.old_prefix=C:/old data.new_prefix=",
            {"old_prefix": "C:\\old"},
        ),
        (
            {"m.csv": "audio,text\nc.flac,b\nc.flac,a, b\n"},
            "m.csv:3: the row has more cells",
            {"skip_bad_samples": True},
        ),
        (
            {"wav.scp": "u c.flac\n", "text": "u b\nv a\n"},
            "text:2: .* no audio for v",
            {"skip_bad_samples": True},
        ),
    ],
)
def test_what_detection_cannot_know_has_a_message_and_a_key(corpus, files, message, fix):
    with pytest.raises(InputError, match=message):
        read(write(corpus, files))
    assert [u.text for u in read(write(corpus, files), **fix)] == ["b"]


def my_reader(path):
    for name, text in zip(["a b", "c"], TEXTS, strict=True):
        yield {"audio": path / f"wavs/{name}.flac", "text": text}


def test_a_reader_of_ones_own(corpus):
    assert_right(read(corpus, reader=f"{__name__}.my_reader"))
    with pytest.raises(InputError, match="a function of your own"):
        read(corpus, reader="shutil.which")


def cuts_file(corpus, cuts):
    lhotse.CutSet.from_cuts(cuts).to_file(corpus / "cuts.jsonl.gz")
    return corpus / "cuts.jsonl.gz"


def cut_of(path, *texts):
    cut = lhotse.Recording.from_file(path).to_cut()
    cut.supervisions = [
        lhotse.SupervisionSegment(f"s{n}", cut.recording_id, n / 2, 0.5, text=text)
        for n, text in enumerate(texts)
    ]
    return cut


def test_lhotse_renders_what_is_not_a_plain_cut(corpus, caplog, monkeypatch):
    one, both = cut_of(corpus / "wavs/c.flac", "x"), cut_of(corpus / "wavs/both.flac", *TEXTS)
    cuts = [one, both, one.perturb_speed(1.1), one.pad(2), one.append(both), one.perturb_volume(2)]
    listing = cuts_file(corpus, [*cuts, cut_of(corpus / "wavs/a b.flac")])
    found = read(listing)
    assert [u.text for u in found] == ["x", " ".join(TEXTS), "x", "x", f"x {' '.join(TEXTS)}", "x"]
    for utterance, cut in zip(found, cuts, strict=True):
        assert np.array_equal(read_audio(utterance.clip, 16_000), cut.load_audio()[0])
    assert "cuts.jsonl.gz:7: the cut has no transcript" in caplog.text

    lhotse.RecordingSet([both.recording]).to_file(corpus / "x_recordings.jsonl")
    lhotse.SupervisionSet(both.supervisions).to_file(corpus / "x_supervisions.jsonl.gz")
    assert_right(read(corpus / "x_recordings.jsonl"))
    assert_right(read(corpus / "x_supervisions.jsonl.gz"))
    monkeypatch.setitem(sys.modules, "lhotse", None)
    with pytest.raises(InputError, match="'lhotse' extra"):
        read(listing)


@pytest.mark.parametrize("layout", ["kaldi", "cut", "padded cut"])
def test_a_command_runs_only_on_opt_in(corpus, layout):
    command, cut = "touch ran; cat wavs/c.flac", cut_of(corpus / "wavs/c.flac", "x")
    cut.recording.sources = [lhotse.audio.AudioSource("command", [0], command)]
    if layout == "kaldi":
        listing = write(corpus, {"wav.scp": f"u {command} |", "text": "u x"})
    else:
        listing = cuts_file(corpus, [cut if layout == "cut" else cut.pad(1)])
    with pytest.raises(InputError, match=r":1: .*touch ran.*data.allow_commands=true"):
        read(listing)
    assert not (corpus / "ran").exists()
    (utterance,) = read(listing, allow_commands=True)
    assert np.array_equal(read_audio(utterance.clip, 16_000)[:8000], AUDIO[1])


def test_a_url_is_fetched_only_on_opt_in_which_stored_weights_do_not_carry(corpus, cli):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=corpus)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/wavs/c.flac"
        data = f"data.test={write(corpus, {'m.csv': f'audio,text{chr(10)}{url},do'})}"
        refused = cli.train("asr_ctc", data)
        run = cli.train("asr_ctc", data, "data.allow_commands=true")
        stored = cli("eval", run.dir)
        server.shutdown()
    assert "GET /wavs" in run.err
    assert (refused.status, run.status, stored.status) == (2, 0, 2)
    assert "GET" not in refused.err + stored.err


SENTENCES = st.text(st.sampled_from("ab é你\"',;|\t\n\\#"), min_size=0, max_size=12)


@given(
    texts=st.lists(SENTENCES.filter(lambda text: text.count("\n") < 2), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    text_first=st.booleans(),
)
def test_what_a_csv_writer_wrote_reads_back(audio, texts, delimiter, quoting, text_first):
    rows = [["audio", "text"], *(["c.flac", text] for text in texts)]
    writer = csv.writer(table := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows(row[::-1] if text_first else row for row in rows)
    found = read(write(audio, {"m.csv": table.getvalue()}), blank_transcripts=True)
    assert [u.text for u in found] == [" ".join(text.split()) for text in texts]


@pytest.fixture(scope="module", params=[*LAYOUTS, "cuts"])
def intact(request, audio):
    """A folder with the audio, and the text of one layout's files."""
    folder = audio.parent / f"damaged {request.param}"
    shutil.copytree(audio, folder / "wavs")
    cut = cut_of(audio / "c.flac", "x")
    cuts = {"c.jsonl": "\n".join(json.dumps(c.to_dict()) for c in (cut, cut.perturb_speed(2)))}
    return folder, LAYOUTS.get(request.param, cuts)


@given(data=st.data())
def test_a_damaged_listing_gives_readable_samples_or_our_error(audio, intact, data):
    folder, files = intact[0], dict(intact[1])
    name = data.draw(st.sampled_from(list(files)))
    start = data.draw(st.integers(0, len(files[name])))
    junk = data.draw(st.text(st.sampled_from('\0\n\t "{}[],:|-9e\\é'), max_size=3))
    files[name] = files[name][:start] + junk + files[name][start + data.draw(st.integers(0, 9)) :]
    try:
        lengths = [len(read_audio(u.clip, 16_000)) for u in read(write(folder, files))]
    except InputError as error:
        assert str(audio.parent) in str(error)
    else:
        assert all(lengths)


@pytest.mark.skipif(not FORMATS.is_dir(), reason="needs the real corpora in ../shared/data")
def test_real_layouts_agree():
    counts = {"librispeech": 6, "nemo-offsets": 3, "kaldi-pipes": 6, "kaldi-segments": 3}
    counts |= {"lhotse": 6, "speechbrain": 6, "commonvoice": 6, "hf-audiofolder": 3}
    counts |= {"kaldi-espnet": 4, "ljspeech": 2, "lhotse/cuts_sp.jsonl.gz": 18}
    plain, heard = TextConfig(case="lower", punctuation="remove"), {}
    for number, (name, count) in enumerate(counts.items()):
        utterances = read_speech(FORMATS / name, "train", text=plain)
        assert len(utterances) == count
        for utterance in utterances if number < 8 else ():
            found = read_audio(utterance.clip, 16_000)
            first = heard.setdefault(utterance.text, found)
            if name == "commonvoice":
                assert (found[: len(first)] - first).norm() < 0.2 * first.norm()
            else:
                assert torch.equal(found, first)
    assert len(heard) == 6
    assert len(read_speech(FORMATS / "hf-audiofolder", "test")) == 3
