"""Made-up prompts and answers for flan-t5-small, whose grammar a model can learn."""

import random
from typing import Any

FLAN_T5 = "google/flan-t5-small"
_TASKS = ["translate English to German: {}", "summarize: {}", "Fix the grammar: {}", "{}"]
_TASKS += ["Is this true? {}", "Write a question about this text. {}", "{} What happens next?"]
_WHO = ["The baker", "My sister", "A tired pilot", "Nobody", "The committee", "An old dog", "We"]
_WHAT = ["sold 14 boats", "lost the key", "sang", "painted a red door", "did not sleep", "ran home"]
_WHEN = ["in 1987.", "before the storm!", "at 6:45 pm.", "again?", "while it snowed in Oslo.", "."]


def draw_batch(tokenizer: Any, draw: random.Random) -> Any:
    def text(most: int) -> str:
        sentences = range(draw.randint(1, most))
        return " ".join(" ".join(map(draw.choice, (_WHO, _WHAT, _WHEN))) for _ in sentences)

    sources = [draw.choice(_TASKS).format(text(5)) for _ in range(4)]
    targets = [text(2) for _ in sources]
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch
