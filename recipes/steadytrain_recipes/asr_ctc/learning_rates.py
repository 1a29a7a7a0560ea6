"""Choose the rates for a pretrained encoder, by how much of its head it has to learn anew.

A rate that learns a new alphabet in minutes harms a model that already knows the language.
"""

import logging
from collections.abc import Collection, Iterable

from steadytrain_recipes.asr_ctc.config import AsrConfig
from steadytrain_recipes.asr_ctc.hub_encoder import HubModelConfig

log = logging.getLogger(__name__)

# For a head that stays, and for one that is new or gains letters.
_RATES = {"whole": (3e-5, 2e-4), "lora": (3e-4, 1e-3), "adapter": (1e-3, 1e-3)}
_NEW_HEADS_RATE, _HIGHEST_FACTOR = 2e-3, 20
_LEAST_SHARE = 0.1  # of the transcripts. Fewer are loanwords and names


def needs_new_letters(texts: Iterable[str], added: Collection[str]) -> bool:
    if not (letters := {c for token in added for c in token if c.isalpha()}):
        return False
    found = [not letters.isdisjoint(text) for text in texts]
    return sum(found) >= _LEAST_SHARE * len(found)


def choose_rates(config: AsrConfig, has_new_head: bool) -> None:
    """Fills in those of `optim.lr` and `optim.lr_factors.output` that the user has left open."""
    model, optim = config.model, config.optim
    if not isinstance(model, HubModelConfig):
        return
    if optim.lr == "auto":
        kind = "adapter" if model.language and model.adapter_only else "whole"
        optim.lr = _RATES["lora" if model.lora_rank else kind][has_new_head]
        reason = "has new tokens to learn" if has_new_head else "knows these tokens"
        log.info("Chose optim.lr=%g, as the model %s.", optim.lr, reason)
    if has_new_head and "output" not in optim.lr_factors and 0 < optim.lr < _NEW_HEADS_RATE:
        factor = min(round(_NEW_HEADS_RATE / optim.lr, 1), _HIGHEST_FACTOR)
        optim.lr_factors = {"output": factor, **optim.lr_factors}
