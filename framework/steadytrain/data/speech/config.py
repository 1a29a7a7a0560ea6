"""How a speech corpus is batched, and what detection cannot know about it."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from steadytrain.batching.config import DataConfig
from steadytrain.fields import Names


class SpeechDataConfig(DataConfig):
    batch_seconds: PositiveFloat = 24.0
    """Audio in a batch, padding included, before any speed perturbation."""
    min_seconds: NonNegativeFloat | None = None
    """Shorter utterances of the training data are left out, counted and named."""
    max_seconds: PositiveFloat | None = None
    """So are longer ones. `data.valid` and `data.test` are always scored whole."""
    hold_out: Literal["utterances", "speakers"] = "utterances"
    """What `valid_share` is a share of."""
    audio_column: Names = []  # noqa: RUF012 (pydantic copies defaults)
    """Of a table, if its name is not a usual one. Give several if the corpora differ."""
    text_column: Names = []  # noqa: RUF012
    """As `audio_column`."""
    allow_commands: bool = False
    """Run the commands, and fetch the URLs, that data files hold. Only for files that you trust."""
    reader: str | None = None
    """The dotted path of a function that takes a path, and yields a dict for each utterance."""

    @model_validator(mode="after")
    def _limits_leave_room(self) -> Self:
        if self.max_seconds and (self.min_seconds or 0) > self.max_seconds:
            raise ValueError("data.min_seconds must not be over data.max_seconds")
        return self
