"""How long a checkpoint of 500 MB holds training up, against a write that training waits for."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import steadytrain
from benchmarks.timing import machine

# With AdamW's state, the EMA and the inference weights, 25 million parameters make 500 MB.
MODEL = ["recipe=dit", "model=dit_tiny", "model.width=480", "model.depth=6", "model.mlp_ratio=4"]
MODEL += ["optim=adamw"]
SMALL = ["data.batch_size=8", "data.valid_share=0.005", "sampling.steps=1", "ema.decay=0.99"]
EVERY, SAVES = 20, 5


class Clock(steadytrain.Hook):
    """From the end of a step to the next forward pass, and from there to that step's end."""

    gaps: dict[int, float]
    steps: dict[int, float]

    def __init__(self, waits: bool) -> None:
        self._waits, self._ended, self._began = waits, 0.0, 0.0
        Clock.gaps, Clock.steps = {}, {}

    def on_start(self, trainer: Any) -> None:
        def begin(*_: Any) -> None:
            if self._ended:
                if self._waits:
                    trainer._checkpointer.finish_write()
                self._began = time.perf_counter()
                self.gaps[trainer.step - 1], self._ended = self._began - self._ended, 0.0

        trainer.model.register_forward_pre_hook(begin)

    def on_step(self, trainer: Any, result: Any) -> None:
        self._ended = time.perf_counter()
        self.steps[trainer.step] = self._ended - self._began


def measure(waits: bool, overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as run:
        steps = [f"checkpoint.every_steps={EVERY}", f"trainer.max_steps={EVERY * (SAVES + 1)}"]
        hook = ["hooks.clock._target_=__main__.Clock", f"hooks.clock.waits={waits}"]
        steadytrain.train(*MODEL, *SMALL, *steps, *hook, f"run.dir={run}", *overrides)
        size = sum(file.stat().st_size for file in Path(run, "checkpoints/last").iterdir())
    saves = range(EVERY, EVERY * SAVES + 1, EVERY)
    stalls, usual = [Clock.gaps[step] for step in saves], statistics.median(Clock.steps.values())
    slower = [sum(Clock.steps[step + n] - usual for n in range(1, EVERY // 2)) for step in saves]
    print(f"{'Waiting' if waits else 'In the background'}, for {size / 1e6:.0f} MB:")
    print(f"  stalls: {', '.join(f'{stall:.3f}' for stall in stalls)} s")
    print(f"  the next steps, of {usual:.3f} s each, lose {statistics.median(slower):.3f} s in all")
    return statistics.mean(stalls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as trainer.device=cpu")
    overrides = parser.parse_args().overrides
    print(machine())
    waiting, background = (measure(waits, overrides) for waits in (True, False))
    print(f"The mean stall is {background / waiting:.2f}x that of waiting.")


if __name__ == "__main__":
    main()
