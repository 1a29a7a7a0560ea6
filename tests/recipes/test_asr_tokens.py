"""A warm start's tokens and settings, and tokenizers of one's own."""

import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import yaml

import steadytrain
from helpers import read_rows, renamed, write_files
from steadytrain_recipes.asr.tokenizer_files import read_tokenizer
from steadytrain_recipes.asr.tokenizers import load_tokenizer

EXPERIMENT = "defaults: [{override /recipe: asr_ctc}]\nmodel: {dropout: 0.3}"


@pytest.mark.parametrize("kind", ["word", "char", "sentencepiece"])
def test_a_warm_start_begins_as_its_source(cli, tone_runs, tones, other_tones, tmp_path, kind):
    def start(name, data):
        frozen = [
            "optim.lr=0",
            "trainer.precision=fp32",
            "trainer.max_steps=1",
            f"data.train={data}",
            f"data.valid={other_tones}",
        ]
        run = steadytrain.train(
            "recipe=asr_ctc", f"run.init_from={tone_runs(kind)}", *frozen, f"run.dir={name}"
        )
        return run, hypotheses(run.dir / "results/valid.jsonl")

    def hypotheses(file):
        return {row["id"]: row["hypothesis"] for row in read_rows(file)}

    source = json.loads(cli("eval", tone_runs(kind), other_tones, "--json", "--out", "source").out)
    expected = hypotheses(tmp_path / "source/test.jsonl")
    same, found = start("same", renamed(tones, tmp_path, do="re", mi="fa"))
    assert found == expected
    assert same.summary["metrics"]["valid/loss"] == pytest.approx(source["test/loss"], rel=1e-3)
    wider, found = start("wider", renamed(tones, tmp_path, do="Dó", mi="你"))
    assert found == expected
    tokenizer = steadytrain.load(wider.dir).recipe.tokenizer
    ids, missing = tokenizer.encode("Dó re 你 do")
    assert (tokenizer.decode(ids), missing) == ("Dó re 你 do", [])


def test_what_is_overridden_is_not_inherited(cli, tones):
    first = cli.train(
        "asr_ctc", "text.case=upper", "features.mels=24", "tokenizer.kind=char", steps=1
    )
    write_files({"conf/experiment/mine.yaml": EXPERIMENT})

    def config(*overrides):
        shown = cli("train", "-cd", "conf", f"run.init_from={first.dir}", *overrides, "-c", "job")
        values = yaml.safe_load(shown.out)
        return (
            values["model"]["width"],
            values["model"]["dropout"],
            values["features"]["mels"],
            values["text"]["case"],
        )

    assert config("recipe=asr_ctc") == (32, 0.1, 24, "upper")
    assert config("recipe=asr_ctc", "text.case=keep", "model.width=96") == (96, 0.1, 24, "keep")
    assert config("recipe=asr_ctc", "model=conformer_tiny") == (96, 0.1, 24, "upper")
    assert config("experiment=mine") == (32, 0.3, 24, "upper")

    command = [
        "train",
        "recipe=asr_ctc",
        f"run.init_from={first.dir}",
        f"data.train={tones}",
        "run.dir=next",
    ]
    assert "Tokens: 4, by word" in cli(*command, "tokenizer.kind=word", "trainer.max_steps=1").err
    first.dir.rename("gone")
    assert cli(*command, "tokenizer.kind=word", "trainer.max_steps=2").status == 0


def test_a_tokenizer_of_ones_own_is_stored_and_not_extended(cli):
    Path("tokens.txt").write_text("<blk> 0\nd 1\no 2\nr 3\ne 4\nm 5\ni 6\nf 7\nz 8\n<space> 9\n")
    run = cli.train("asr_ctc", "tokenizer.file=tokens.txt", steps=1)
    assert "tokens that the model lacks" in run.err and "'a'" in run.err
    Path("tokens.txt").unlink()
    assert steadytrain.load(run.dir).recipe.tokenizer.labels == ["", *"doremifz "]
    assert (
        "by word"
        in cli.train("asr_ctc", f"run.init_from={run.dir}", "tokenizer.kind=word", steps=1).err
    )


def test_each_kind_of_tokenizer_file(tmp_path):
    texts = ["do re mi", "fa do", "re re"] * 5
    prefix = str(tmp_path / "pieces")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix=prefix,
        vocab_size=14,
        unk_id=2,
        bos_id=0,
        eos_id=1,
        minloglevel=2,
    )
    subwords = tokenizers.SentencePieceBPETokenizer()
    subwords.train_from_iterator(texts, 14, show_progress=False)
    subwords.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "vocab.json").write_text(
        json.dumps({t: n for n, t in enumerate([*"|doremifa", "[PAD]"])})
    )
    (tmp_path / "words.txt").write_text("do\r\nre\r\nmi\r\nfa\r\n", "utf-16")
    for name in ("pieces.model", "tokenizer.json", "vocab.json", "words.txt"):
        tokenizer = load_tokenizer(json.loads(json.dumps(read_tokenizer(tmp_path / name))))
        ids, missing = tokenizer.encode("mi fa z do")
        assert (tokenizer.decode(ids), missing) == ("mi fa do", ["z"]) and 0 not in ids
    for name, content in {"a.model": "text", "b.json": "{", "c.json": "[1]", "d.txt": ""}.items():
        (tmp_path / name).write_text(content)
        with pytest.raises(steadytrain.InputError, match=rf"{name} .* Set tokenizer\.file"):
            read_tokenizer(tmp_path / name)
