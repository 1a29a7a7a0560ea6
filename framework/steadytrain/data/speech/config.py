"""The keys for what detection cannot know about a speech corpus."""

from steadytrain.data.config import DataConfig
from steadytrain.fields import Names


class SpeechDataConfig(DataConfig):
    audio_column: Names = []  # noqa: RUF012 (pydantic copies defaults)
    """For a table. Give several names if the corpora differ."""
    text_column: Names = []  # noqa: RUF012
    allow_commands: bool = False
    """Run the commands, and fetch the URLs, that data files hold. Only for files that you trust."""
    reader: str | None = None
    """The dotted path of a function that takes a path, and yields a dict for each utterance."""
