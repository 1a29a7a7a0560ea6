"""Write a fine-tuned CTC model as transformers reads it, and read it back to compare."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.pretrained import compare_texts, compare_values, merge_lora, quiet, reloading
from steadytrain_recipes.asr import BLANK, SPACES, Subwords, Tokenizer, example_speech
from steadytrain_recipes.asr_ctc import hub
from steadytrain_recipes.asr_ctc.decoding import words_of
from steadytrain_recipes.asr_ctc.hub_encoder import HubEncoder

_SECONDS_TRIED = 3


@torch.no_grad()
def save_for_transformers(
    encoder: HubEncoder, model: nn.Module, tokenizer: Tokenizer, dtype: torch.dtype, out: Path
) -> None:
    """The checkpoint's own tokens get their rows back, and the blank its place among them."""
    rate = encoder.described["sample_rate"]
    audio = example_speech(rate)[: _SECONDS_TRIED * rate]
    logits, frames = model.eval()(audio[None], torch.tensor([len(audio)]))
    merge_lora(model)
    rows, own = list(range(tokenizer.classes)), encoder.described["labels"]
    is_own = own and tokenizer.labels[1 : len(own)] == list(filter(None, own))
    blank = own.index("") if is_own else tokenizer.blank_in_file
    rows.insert(blank, rows.pop(BLANK))
    values = encoder.described["config"] | {"vocab_size": len(rows), "pad_token_id": blank}
    with quiet():
        with torch.device("meta"):
            original = hub.build_whole(values)
        tensors = _as_named_by(original, encoder, model.state_dict(), rows)
        original.load_state_dict(tensors, assign=True)
        original.config = hub.library().AutoConfig.for_model(**values)  # with its LayerDrop
        original.to(dtype).save_pretrained(out)
        hub.feature_extractor(encoder.described).save_pretrained(out)
        labels = [tokenizer.labels[row] for row in rows]
        if isinstance(tokenizer, Subwords):
            _write_subwords(tokenizer, labels, blank, out)
        else:
            _write_table(labels, out)
    _compare(out, audio, logits[0, : int(frames), rows], dtype, tokenizer, rows)


def _compare(
    out: Path,
    audio: Tensor,
    logits: Tensor,
    dtype: torch.dtype,
    tokenizer: Tokenizer,
    rows: list[int],
) -> None:
    """`rows` has our class for each id of the export."""
    with reloading("transformers"):
        loaded = hub.library().pipeline(
            "automatic-speech-recognition", str(out), device="cpu", dtype="float32"
        )
        extractor = loaded.feature_extractor
        inputs = extractor(
            audio.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt"
        )
        compare_values("the logits", loaded.model(**inputs).logits[0, : len(logits)], logits, dtype)
        # Each token that writes text, between two others. Marks such as <unk> are not compared.
        ids = [n for n, row in enumerate(rows) if not _is_mark(tokenizer.labels[row])]
        path = [n for pair in zip(ids, reversed(ids), strict=True) for n in pair]
        words = words_of([rows[n] for n in path], tokenizer)
        text = " ".join(word.text for word in words)
        compare_texts("its tokenizer decodes", loaded.tokenizer.decode(path).split(), text.split())
        if tokenizer.spells_spaces and max(len(tokenizer.labels[rows[n]]) for n in ids) == 1:
            found = loaded.tokenizer(text, add_special_tokens=False).input_ids
            ours = (tokenizer.labels[row] for row in tokenizer.encode(text)[0])
            compare_texts("its tokenizer encodes", [tokenizer.labels[rows[n]] for n in found], ours)


def _is_mark(label: str) -> bool:
    return len(label) > 2 and label[0] + label[-1] in ("<>", "[]")


def _as_named_by(
    original: Any, encoder: HubEncoder, own: dict[str, Tensor], rows: list[int]
) -> dict[str, Tensor]:
    head, tensors = hub.head_name(original), {}
    for name, like in original.state_dict().items():
        if name.startswith(f"{head}."):
            tensors[name] = own[name.replace(head, "output")][rows].view(like.shape)
        elif (own_name := encoder.own_name(name, original)) in own:
            tensors[name] = own[own_name]
        else:  # a model that draws no masks has no embedding for them
            tensors[name] = torch.zeros(like.shape)
    return tensors


def _write_table(labels: list[str], out: Path) -> None:
    """In transformers' older layout, the only one from which it loads a delimiter other than |."""

    def unused(*candidates: str) -> str:
        return next(token for token in candidates if token not in labels)

    pad, delimiter = unused("<pad>", "[PAD]", "<blank>"), unused(*(s for s in SPACES if s != " "))
    tokens = [{"": pad, " ": delimiter}.get(label, label) for label in labels]
    special: dict[str, str | None] = {"pad_token": pad, "word_delimiter_token": delimiter}
    for role, usual in (("unk", ["<unk>", "[UNK]"]), ("bos", ["<s>"]), ("eos", ["</s>"])):
        special[f"{role}_token"] = next((token for token in usual if token in labels), None)
    special["unk_token"] = special["unk_token"] or "<unk>"
    settings = {"tokenizer_class": "Wav2Vec2CTCTokenizer", "clean_up_tokenization_spaces": False}
    for name, values in {
        "vocab.json": {token: number for number, token in enumerate(tokens)},
        "special_tokens_map.json": {key: token for key, token in special.items() if token},
        "tokenizer_config.json": settings | special,
    }.items():
        (out / name).write_text(json.dumps(values, ensure_ascii=False) + "\n", encoding="utf-8")


def _write_subwords(tokenizer: Subwords, labels: list[str], blank: int, out: Path) -> None:
    backend = tokenizer.library_copy()
    if blank >= backend.get_vocab_size():
        backend.add_special_tokens(["<pad>"])
    backend.add_tokens(labels[backend.get_vocab_size() :])
    # The one class of transformers that decodes CTC paths for any tokenizer.json.
    written = hub.library().ParakeetTokenizer(
        tokenizer_object=backend, pad_token=backend.id_to_token(blank)
    )
    written.save_pretrained(out)
