"""What a scan notes of each sample in a shard. It does not depend on how a run uses them."""

import re
from typing import IO, Any, NamedTuple

from steadytrain.data.shards.members import Media, Member
from steadytrain.errors import InputError, MissingExtraError

LIST_OF_TEXTS = re.compile("caption|prompt|sentences|^texts?$|^tags$", re.IGNORECASE)
"""The names of the only lists that are read. Others, such as of timed words, can be large."""


class Sample(NamedTuple):
    """It is stored as JSON."""

    source: str
    files: dict[str, Any]
    """By column: what `described` gives, or the path of a file that is not in the shard."""
    values: dict[str, Any]
    """The other columns."""
    fault: str = ""


def described(member: Member, content: IO[bytes], media: Media) -> list[Any]:
    """The member's fields after its shard, then its header or what is wrong with it."""
    try:
        return [*member[1:], media.header(content, member.name)]
    except MissingExtraError:  # the result would outlast its installation
        raise
    except InputError as error:
        return [*member[1:], str(error)]
