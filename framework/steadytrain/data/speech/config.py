"""How a speech corpus is batched, and what detection cannot know about it."""

from typing import Literal

from pydantic import PositiveFloat

from steadytrain.data.config import DataConfig
from steadytrain.fields import Names


class SpeechDataConfig(DataConfig):
    batch_seconds: PositiveFloat = 24.0
    """Audio in a batch, padding included, before any speed perturbation."""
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
