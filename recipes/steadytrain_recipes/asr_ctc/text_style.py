"""Fit the case and punctuation of transcripts to the tokens that a model comes with."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from steadytrain.data import TextConfig, Utterances, is_punctuation, is_turkic
from steadytrain_recipes.asr import load_tokenizer

log = logging.getLogger(__name__)

_IN_WORDS = "'-"
_CASES: tuple[Literal["lower", "upper"], ...] = ("lower", "upper")


def case_of(labels: Iterable[str]) -> str:
    """The `text.case` that leaves the single letters among them as they are."""
    letters = "".join(label for label in labels if len(label) == 1 and label.isalpha())
    fitting = [c for c in _CASES if TextConfig(case=c).normalize(letters) == letters]
    return fitting[0] if len(fitting) == 1 else "keep"


def style_of(tokens: dict[str, Any], text: TextConfig) -> dict[str, Any]:
    """Values of `text.*`, to store with the tokens. `tokens` is empty if they are to be learnt."""
    style = {key: tokens[key] for key in TextConfig.model_fields if key in tokens}
    if text.punctuation == "auto" and "punctuation" not in style:
        labels = load_tokenizer(tokens).labels if tokens else []
        marks = {c for label in labels if len(c := label.strip()) == 1 and is_punctuation(c)}
        style["punctuation"] = "keep" if marks - set(_IN_WORDS) else "remove"
        style["word_marks"] = text.word_marks + "-" * ("-" in marks)
        if style["punctuation"] == "remove":
            log.info("The model has no punctuation, so it is removed. See text.punctuation.")
    return style


def needs_turkic_case(utterances: Utterances, text: TextConfig, style: Mapping[str, Any]) -> bool:
    """For transcripts that were converted to the head's case by the general rules."""
    is_converted = text.case == "keep" and style.get("case", "keep") != "keep"
    return is_converted and not styled(text, style).turkic and is_turkic(utterances.texts())


def styled(text: TextConfig, style: Mapping[str, Any]) -> TextConfig:
    """`style` fills in what the user has left open."""
    keys = ["case", "turkic"] * (text.case == "keep")
    keys += ["punctuation", "word_marks"] * (text.punctuation == "auto")
    return text.model_copy(update={key: style[key] for key in keys if style.get(key)})
