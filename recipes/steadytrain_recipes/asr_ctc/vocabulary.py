"""Where a new run's tokens come from: an earlier run, the model's head, a file, or the text."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from steadytrain import InputError
from steadytrain.data import Utterances
from steadytrain.errors import abridge
from steadytrain_recipes.asr import extend_tokens, load_tokenizer, read_tokenizer
from steadytrain_recipes.asr_ctc.config import AsrConfig
from steadytrain_recipes.asr_ctc.encoders import Encoder
from steadytrain_recipes.asr_ctc.learning_rates import needs_new_letters

log = logging.getLogger(__name__)

Stored = dict[str, Any]
"""The JSON values from which `load_tokenizer` makes a tokenizer."""


def inherited_tokens(
    config: AsrConfig, earlier: Mapping[str, Any], stored: Stored
) -> Stored | None:
    """Those of a run whose config was `earlier`, unless this one's asks for others."""
    tokenizer = config.tokenizer
    if tokenizer.file and tokenizer.kind != "auto":  # the key that was inherited gives way
        if str(tokenizer.file) == earlier["tokenizer"].get("file"):
            tokenizer.file = None
        else:
            tokenizer.kind = "auto"
    head = getattr(config.model, "head", "auto")
    has_other_head = head not in ("auto", earlier["model"].get("head"))
    return stored if not has_other_head and tokenizer.keeps(earlier["tokenizer"], stored) else None


class Vocabulary:
    def __init__(self, config: AsrConfig, encoder: Encoder, inherited: Stored | None) -> None:
        self._config, self._inherited = config.tokenizer, inherited
        if self._config.file and self._config.kind != "auto":
            raise InputError("A tokenizer.file has its own kind. Set tokenizer.kind=auto.")
        self.of_head = encoder.own_tokens("file" if self._config.file else self._config.kind)

    @cached_property
    def given(self) -> Stored | None:
        """None if they are to be learnt from the text."""
        file = self._config.file
        return self._inherited or self.of_head or (read_tokenizer(file) if file else None)

    def for_text(self, utterances: Utterances, may_grow: bool) -> tuple[Stored, bool]:
        """The tokens, and whether the head has much to learn: all of them, or an alphabet."""
        if not self.given:
            stored = self._config.fit(utterances)
            log.info("Tokens: %d, by %s", load_tokenizer(stored).classes - 1, stored["kind"])
            return stored, True
        is_from_file = bool(self._config.file and not self._inherited)
        if not may_grow or is_from_file:
            return self.given, is_from_file
        stored, added = extend_tokens(self.given, utterances)
        if added:
            log.info("Added %d tokens to the head: %s", len(added), abridge(map(repr, added), 40))
        return stored, needs_new_letters(utterances.texts(), added)
