"""Spread a text evenly over the audio's tokens. Attention learns the true timing from there."""

import numpy as np

NO_TEXT = 0
_NEIGHBOURS = np.array([-1, 0, 1])


class Alphabet:
    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.symbols = ["", *(f"{place}:{c}" for place in _NEIGHBOURS for c in characters)]
        """A character has one for each place: before, at and after a token."""

    def spread(self, text: str, tokens: int) -> np.ndarray:
        """(tokens, 3) symbols. Unknown characters are skipped."""
        known = np.array([self.characters.index(c) for c in f" {text} " if c in self.characters])
        places = (np.arange(tokens) * len(known) // tokens)[:, None] + _NEIGHBOURS
        firsts = 1 + len(self.characters) * np.arange(len(_NEIGHBOURS))
        return firsts + known[places.clip(0, len(known) - 1)]
