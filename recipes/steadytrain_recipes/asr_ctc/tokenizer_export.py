"""Write a tokenizer as transformers reads it."""

import json
from pathlib import Path

from steadytrain_recipes.asr_ctc import hub
from steadytrain_recipes.asr_ctc.tokenizers import Subwords, Tokenizer


def write_tokenizer(tokenizer: Tokenizer, rows: list[int], blank: int, out: Path) -> None:
    """`rows` has our class for each id of the export."""
    labels = [tokenizer.labels[row] for row in rows]
    if isinstance(tokenizer, Subwords):
        _write_subwords(tokenizer, labels, blank, out)
        return

    def unused(*candidates: str) -> str:
        return next(token for token in candidates if token not in labels)

    pad, delimiter = unused("<pad>", "[PAD]", "<blank>"), unused("|", "\u2581", "<space>")
    tokens = [{"": pad, " ": delimiter}.get(label, label) for label in labels]
    ids = json.dumps({token: number for number, token in enumerate(tokens)}, ensure_ascii=False)
    (vocabulary := out / "vocab.json").write_text(ids, encoding="utf-8")
    special: dict[str, str | None] = {"pad_token": pad, "word_delimiter_token": delimiter}
    for role, usual in (("unk", ["<unk>", "[UNK]"]), ("bos", ["<s>"]), ("eos", ["</s>"])):
        special[f"{role}_token"] = next((token for token in usual if token in labels), None)
    special["unk_token"] = special["unk_token"] or "<unk>"
    written = hub.library().Wav2Vec2CTCTokenizer(
        vocabulary, clean_up_tokenization_spaces=False, **special
    )
    written.save_pretrained(out)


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
