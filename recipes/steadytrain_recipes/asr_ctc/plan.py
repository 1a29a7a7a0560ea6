"""Choose the keys that are `auto` from the corpus, the run's length and the machine.

Every rule rests on two figures: the hours of the corpus, and the hours that the run will hear.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from steadytrain.data import Utterances
from steadytrain.optim import MuonConfig
from steadytrain_recipes.asr import ConformerSettings, decoded_mb
from steadytrain_recipes.asr_ctc.checks import MOST_UNALIGNABLE
from steadytrain_recipes.asr_ctc.config import AsrConfig
from steadytrain_recipes.asr_ctc.hub_encoder import HubModelConfig
from steadytrain_recipes.asr_ctc.model import ConformerConfig

log = logging.getLogger(__name__)


class Size(NamedTuple):
    least_corpus_hours: float
    least_heard_hours: float
    width: int
    depth: int
    outer_depth: int
    heads: int
    mlp_ratio: int
    subsampling_channels: int
    mels: int


# The largest that the corpus and the run both allow is taken. The first is `conformer_tiny`.
SIZES = [
    Size(0, 0, 96, 3, 0, 4, 2, 32, 40),
    Size(0.25, 0, 96, 2, 3, 2, 2, 32, 40),
    Size(0.75, 20, 128, 2, 3, 2, 2, 32, 40),
    Size(2, 55, 160, 2, 3, 2, 2, 32, 40),
    Size(4, 150, 192, 3, 4, 4, 2, 32, 40),
    Size(20, 1_000, 256, 8, 4, 4, 3, 64, 80),
    Size(100, 8_000, 384, 12, 4, 6, 4, 128, 80),
    Size(500, 30_000, 512, 14, 6, 8, 4, 128, 80),
]
_WORTH_OF_CLOSED_VOCABULARY = 0.25  # an hour of digits or commands holds less to learn
_BATCH_PER_ROOT_SECOND, _LEAST_BATCH, _LEAST_BATCHES_IN_EPOCH = 0.15, 24.0, 50
_LR = 8e-3
_SUBWORDS_PER_ROOT_HOUR, _LEAST_SUBWORDS, _MOST_PIECES = 10, 5, 500
_LEAST_EPOCHS_TO_REGULARISE, _LEAST_EPOCHS_TO_DISTORT = 10, 40
_MOST_VALIDATIONS, _SHARE_FOR_VALIDATION, _LEAST_STEPS_BETWEEN = 8, 0.03, 250
_LEAST_CACHE_MB, _MOST_CACHE_MB = 512, 2048


def choose_for_training(config: AsrConfig, train: Utterances, tokens: str | None) -> None:
    """`tokens` is the kind that the model already has, if it has any."""
    chosen = {}
    if isinstance(config.model, ConformerConfig):
        chosen = _choose_for_conformer(config, train, tokens)
    if lr := usual_lr(config):
        chosen |= config.choose({"optim.lr": lr})
    if config.data.workers == 0:  # or each worker would hold a copy
        needed = math.ceil(decoded_mb(train, config.features.sample_rate) * 1.05)
        chosen |= config.choose({"data.cache_mb": _clip(needed, _LEAST_CACHE_MB, _MOST_CACHE_MB)})
    if chosen:
        log.info("Chose for %.3g hours of speech: %s", train.seconds.sum() / 3600, _listed(chosen))


def choose_validation(config: AsrConfig, train_seconds: float, valid_seconds: float) -> None:
    if not isinstance(config.model, ConformerConfig):
        config.choose({"trainer.validate_every": _LEAST_STEPS_BETWEEN})
        return
    heard = _heard_seconds(config, config.model, config.features.mels, train_seconds)
    count = _clip(_SHARE_FOR_VALIDATION * heard // max(valid_seconds, 1), 2, _MOST_VALIDATIONS)
    steps = max(heard / config.data.batch_seconds / count, _LEAST_STEPS_BETWEEN)
    if chosen := config.choose({"trainer.validate_every": math.ceil(steps / 50) * 50}):
        log.info("Chose %s", _listed(chosen))


def usual_lr(config: AsrConfig) -> float | None:
    """None for a model that is not trained from scratch."""
    if isinstance(model := config.model, HubModelConfig):
        return None
    if not isinstance(model, ConformerConfig):
        return _LR
    # Wide and deep models need less. Muon's steps are even, and so may be longer than AdamW's.
    lr = _LR * min(3 / model.depth * 192 / model.width, 1) ** 0.5
    return float(f"{lr if isinstance(config.optim, MuonConfig) else lr / 4:.2g}")


def _choose_for_conformer(
    config: AsrConfig, train: Utterances, tokens: str | None
) -> dict[str, Any]:
    model, seconds = config.model, float(train.seconds.sum())
    assert isinstance(model, ConformerConfig)
    chosen: dict[str, Any] = {}

    is_spelt = tokens == "char"
    if not tokens:
        chosen |= _choose_tokens(config, train)
        tokens = config.tokenizer.kind_for(train)
        has_few_subwords = config.tokenizer.vocab_size < 2 * len(train.characters())
        is_spelt = tokens == "char" or (tokens == "sentencepiece" and has_few_subwords)
    if is_spelt and _is_too_fast(train, 4) and not _is_too_fast(train, 2):
        chosen |= config.choose({"model.subsampling": 2})

    def allows(size: Size) -> bool:
        worth = seconds / 3600 * (_WORTH_OF_CLOSED_VOCABULARY if tokens == "word" else 1)
        candidate = model.model_copy(update=_model_keys(size, config))
        heard = _heard_seconds(config, candidate, size.mels, seconds) / 3600
        return worth >= size.least_corpus_hours and heard >= size.least_heard_hours

    size = next(filter(allows, reversed(SIZES)))
    keys = _model_keys(size, config)
    chosen |= config.choose({f"model.{name}": value for name, value in keys.items()})
    chosen |= config.choose({"features.mels": size.mels})

    # A model needs regularising only as far as it hears the same speech again.
    heard = _heard_seconds(config, model, config.features.mels, seconds)
    epochs, is_tiny = heard / seconds, size is SIZES[0]
    repeats = is_tiny or epochs >= _LEAST_EPOCHS_TO_REGULARISE
    values: dict[str, Any] = {
        "model.dropout": 0.1 * repeats,
        "augment.frequency_masks": 2 * repeats,
        "data.batch_seconds": _batch_seconds(config, heard, seconds),
    }
    if not is_tiny:
        values["augment.time_masks_per_second"] = round(min(epochs / 10, 2.5) * repeats, 1)
    if not is_tiny and type(model) is ConformerConfig:  # another's model takes no warped bins
        values["augment.frequency_warp"] = round(_clip(epochs / 200, 0, 0.06), 2)
        values["augment.distortion"] = float(epochs >= _LEAST_EPOCHS_TO_DISTORT)
    return chosen | config.choose(values)


def _choose_tokens(config: AsrConfig, train: Utterances) -> dict[str, Any]:
    """Subwords are misspelt less than letters are, if there is the speech to learn each from."""
    letters, hours = len(train.characters()), float(train.seconds.sum()) / 3600
    pieces = min(letters + round(_SUBWORDS_PER_ROOT_HOUR * hours**0.5), _MOST_PIECES)
    if pieces < letters + _LEAST_SUBWORDS or config.tokenizer.kind_for(train) == "word":
        return {}
    chosen = config.choose({"tokenizer.kind": "sentencepiece"})
    is_used = config.tokenizer.kind == "sentencepiece"
    return chosen | config.choose({"tokenizer.vocab_size": pieces} if is_used else {})


def _model_keys(size: Size, config: AsrConfig) -> dict[str, Any]:
    """Those of this size that the user has left open, made to fit the others."""
    is_plain = not size.outer_depth
    keys = {k: v for k, v in size._asdict().items() if k in ConformerSettings.model_fields}
    keys |= {"kernel": 15 if is_plain or size.width > 200 else 7, "norm_groups": 4 * is_plain}
    keys |= {"extra_convolutions": int(not is_plain)}
    given = {k: getattr(config.model, k) for k in keys if not config.is_open(f"model.{k}")}
    keys |= given
    if "width" not in given:
        unit = math.lcm(2 * keys["heads"], keys["norm_groups"] or 1)
        keys["width"] = math.ceil(keys["width"] / unit) * unit
    elif "heads" not in given:
        keys["heads"] = math.gcd(keys["heads"], keys["width"] // 2)
    return keys


def _is_too_fast(train: Utterances, subsampling: int) -> bool:
    """Whether too many utterances have more letters than frames."""
    frames = train.seconds * 100 / subsampling
    return bool(np.mean(frames < train.most_ctc_frames() - 1) > MOST_UNALIGNABLE)


def _heard_seconds(config: AsrConfig, model: ConformerSettings, mels: int, corpus: float) -> float:
    """The audio that the run trains on before it meets a limit, with repeats."""
    batch, steps = config.data.batch_seconds, config.trainer.max_steps
    if steps and config.is_open("data.batch_seconds"):  # the one that this many steps will be given
        batch = _batch_seconds(config, (_BATCH_PER_ROOT_SECOND * steps) ** 2, corpus)
    cost = _cost(model, mels) * (2 if config.consistency else 1)
    return config.trainer.data_until_limit(batch, corpus, config.machine_speed / cost)


def _batch_seconds(config: AsrConfig, heard: float, corpus: float) -> float:
    """A longer run spends its audio on more steps and on larger ones, in equal parts."""
    fits_memory = 150 + 2 * config.machine_speed
    batch = min(_BATCH_PER_ROOT_SECOND * heard**0.5, corpus / _LEAST_BATCHES_IN_EPOCH, fits_memory)
    return max(round(batch / 8) * 8.0, _LEAST_BATCH)


def _cost(model: ConformerSettings, mels: int) -> float:
    """Roughly, the seconds that one core takes to train on a second of audio."""
    conformer = model.depth * (7 + 4 * model.mlp_ratio) / (2 if model.outer_depth else 1)
    blocks = (conformer + model.outer_depth * (3 + 2 * model.mlp_ratio)) * model.width
    front = 9 * model.subsampling_channels**2 * mels / 4 * (1 + model.extra_convolutions)
    # Norms and activations cost as much as 200 more columns in each matrix.
    multiplications = (blocks * (model.width + 200) + front) * 100 / model.subsampling
    return 6e-4 + 4e-11 * multiplications


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _listed(values: Mapping[str, Any]) -> str:
    return " ".join(f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in values.items())
