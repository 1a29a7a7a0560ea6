"""From the encoder's output to tokens, by transformers' search and its rules for times."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadytrain import InputError
from steadytrain.pretrained import quiet
from steadytrain_recipes.whisper.checkpoint import Checkpoint, library
from steadytrain_recipes.whisper.config import WhisperDecodingConfig

_LOOP = re.compile(r"(.+?)\1{3,}", re.DOTALL)  # on a reversed text, with a character for each token
_SHORTEST_LOOP = 32
_LATEST_FIRST_TIME = 50  # in frames, as in Whisper's own decoder


class Opening(NamedTuple):
    """What the model makes of each window before it is told anything."""

    encoded: Tensor
    languages: Tensor
    """The probability of each of the checkpoint's languages."""
    no_speech: Tensor


def open_windows(model: Any, features: Tensor, checkpoint: Checkpoint) -> Opening:
    start = torch.full((len(features), 1), checkpoint.start, device=features.device)
    found = model(input_features=features, decoder_input_ids=start, use_cache=False)
    logits = found.logits[:, 0].detach().float()
    silent = logits.softmax(-1)[:, checkpoint.no_speech or 0] * bool(checkpoint.no_speech)
    languages = logits[:, list(checkpoint.languages.values())].softmax(-1)
    return Opening(found.encoder_last_hidden_state, languages, silent)


class Generator:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: WhisperDecodingConfig,
        suppressed: dict[str, list[int]],
    ) -> None:
        self._checkpoint, self._config, self._suppressed = checkpoint, config, suppressed
        self._prompt: list[int] = []
        if text := " ".join((config.prompt or "").split()):
            self._prompt = [checkpoint.mark("startofprev"), *checkpoint.encode(text)]
        if len(self._prompt) > (most := checkpoint.positions // 2):
            raise InputError(
                f"decoding.prompt has {len(self._prompt) - 1} tokens, and Whisper takes "
                f"{most - 1}. Shorten it."
            )

    def __call__(
        self,
        model: Any,
        encoded: Tensor,
        prefixes: Tensor,
        *,
        speech_ends: Sequence[int] | None = None,
        stops_loops: bool = False,
        beams: int = 1,
        temperature: float = 0.0,
    ) -> list[list[int]]:
        """Each row's tokens. They end with the end token, unless they were cut short.

        Given the frame at which each row's speech ends, the tokens include times.
        """
        checkpoint, transformers, is_timed = self._checkpoint, library(), speech_ends is not None
        last = [] if is_timed else [checkpoint.no_timestamps]
        before, after = (
            prefixes.new_tensor(t).repeat(len(prefixes), 1) for t in (self._prompt, last)
        )
        given = torch.cat([before, prefixes, after], 1)
        length, room = given.shape[1], checkpoint.positions - given.shape[1]
        search = {"temperature": temperature, "top_k": 0} if temperature else {}
        settings = transformers.GenerationConfig(
            num_beams=beams,
            do_sample=bool(temperature),
            use_cache=True,
            max_new_tokens=min(self._config.max_tokens or room, room),
            decoder_start_token_id=checkpoint.start,
            eos_token_id=checkpoint.end,
            pad_token_id=checkpoint.start,  # so that a row that is cut short gets no end token
            no_timestamps_token_id=checkpoint.no_timestamps,
            max_initial_timestamp_index=_LATEST_FIRST_TIME,
            begin_suppress_tokens=self._suppressed["begin_suppress_tokens"] or None,
            **search,
        )

        def is_looping(ids: Tensor, scores: Any) -> Tensor:
            """A window's best candidate decides for all, or its other beams would go on looping."""
            each = len(ids) // len(given)
            found = ids.new_tensor([self.loops(row) for row in ids[::each, length:].tolist()])
            return found.bool().repeat_interleave(each)

        suppressed = given.new_tensor(self._suppressed["suppress_tokens"])
        rules: list[Any] = [lambda ids, scores: scores.index_fill(1, suppressed, -torch.inf)]
        if speech_ends is not None:
            rules.append(transformers.WhisperTimeStampLogitsProcessor(settings, length))
            latest = given.new_tensor(speech_ends).repeat_interleave(beams)
            rules.append(partial(self._finish_segment, latest + checkpoint.times.start))
        # Whisper's own method runs the encoder again for each test and each attempt.
        with quiet(), _sharing_the_audio(model, beams):
            sequences = transformers.GenerationMixin.generate(
                model,
                generation_config=settings,
                logits_processor=transformers.LogitsProcessorList(rules),
                stopping_criteria=transformers.StoppingCriteriaList([is_looping] * stops_loops),
                encoder_outputs=transformers.modeling_outputs.BaseModelOutput(encoded),
                decoder_input_ids=given,
            )
        return [[t for t in row[length:] if t != checkpoint.start] for row in sequences.tolist()]

    def _finish_segment(self, latest: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """Whisper starts a segment and ends, if the window seems to cut it. Ours end at pauses."""
        is_open = (ids[:, -2:] >= self._checkpoint.times.start).all(1) & (ids[:, -1] < latest)
        without_end = scores[is_open].index_fill(
            1, ids.new_tensor(self._checkpoint.end), -torch.inf
        )
        scores[is_open] = without_end.log_softmax(1)
        return scores

    def loops(self, tokens: Sequence[int]) -> bool:
        """Whether the text ends by repeating itself, at least four times and at some length."""
        text = "".join(map(chr, reversed(self._checkpoint.text_tokens(tokens))))
        return (found := _LOOP.match(text)) is not None and len(found[0]) >= _SHORTEST_LOOP


@contextmanager
def _sharing_the_audio(model: Any, beams: int) -> Iterator[None]:
    """A window's beams attend to it as the positions of one row.

    transformers would keep its keys and values for each beam, and copy them all at each token.
    """

    def fold(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for value in kwargs.values():
            if hasattr(value, "cross_attention_cache"):
                value.cross_attention_cache.reorder_cache = lambda order: None
        hidden = args[0] if args else kwargs.pop("hidden_states")
        kwargs["key_value_states"] = kwargs["key_value_states"][::beams]
        return (hidden.unflatten(0, (-1, beams)).flatten(1, 2),), kwargs

    def unfold(_: Any, args: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
        return output[0].unflatten(1, (beams, -1)).flatten(0, 1), *output[1:]

    with ExitStack() as hooks:
        for layer in model.model.decoder.layers if beams > 1 else ():
            hooks.enter_context(
                layer.encoder_attn.register_forward_pre_hook(fold, with_kwargs=True)
            )
            hooks.enter_context(layer.encoder_attn.register_forward_hook(unfold))
        yield
