"""DiT-XL/2 and Conformer (L) against their peers, for `make gpu-check`. A CPU gets small sizes."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from benchmarks.speed.contenders.contest import Terms
from benchmarks.speed.racing import (
    PEERS,
    SHARED,
    UNITS,
    Contender,
    Result,
    flops_of_a_step,
    matmul_rate,
    terms_of,
)
from steadytrain.data import read_audio, read_speech
from steadytrain_recipes import SPOKEN_DIGITS

EXTRAS = {"dit": ("diffusers", "accelerate"), "asr_ctc": ("lightning",)}
# Dense half-precision TFLOP/s from NVIDIA's data sheets, by part of the GPU's name.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}
RATIOS = {  # of rates
    "speed_over_peer": ("ours", "peer"),
    "guard_cost": ("bare_loop", "guarded_loop"),
    "trainer_cost": ("bare_loop", "ours"),
}
RATE = 16_000


def race(recipe: str, device: str, modes: list[str]) -> Iterator[dict[str, Any]]:
    """All contenders import and build together. Then each has the device alone, start to end."""
    overrides = _overrides(recipe, device)
    terms = {mode: _terms(recipe, overrides, device, mode) for mode in modes}
    entrants = {
        (mode, name): how for mode in modes for name, how in _entrants(recipe, mode).items()
    }
    everyone = {key: Contender(terms[key[0]], *how) for key, how in entrants.items()}
    config = terms[modes[0]].config
    precision, depth = config["trainer"]["precision"], config["model"]["depth"]
    flops = flops_of_a_step(recipe, overrides, depth)
    for contender in everyone.values():
        with suppress(ChildProcessError):  # its turn reports that
            contender.wait_until_built()
    gpu = torch.cuda.get_device_name() if device == "cuda" else ""
    listed = next((peak * 1e12 for name, peak in PEAKS.items() if name in gpu), None)
    peak = listed or matmul_rate(device, precision)
    torch.cuda.empty_cache()
    settings = [setting for setting in overrides if not setting.startswith("data.train")]
    yield {"settings": settings, "precision": precision, "unit": f"{UNITS[recipe]} a second"}
    yield {"peak_tflops": peak / 1e12, "peak_from": "data sheet" if listed else "a large matmul"}
    missing = ", ".join(_missing(recipe))
    yield {"peer": f"skipped: {missing} is not installed" if missing else PEERS[recipe]}

    found: dict[str, dict[str, Any]] = {mode: {} for mode in modes}
    failures = []
    for (mode, name), contender in everyone.items():
        try:
            result = _undisturbed_turn(contender, terms[mode])
        except ChildProcessError as error:
            failures.append(f"{name}, {mode}: {str(error)[-1000:]}")
            continue
        row = found[mode]
        row[name] = {"rate": result["amount"] / result["seconds"]}
        row[name]["peak_memory_mb"] = result["training_mb"]
        if name == "ours":
            row[name]["mfu"] = flops * terms[mode].turn / result["seconds"] / peak
        for ratio, (top, bottom) in RATIOS.items():
            if top in row and bottom in row:
                row[ratio] = row[top]["rate"] / row[bottom]["rate"]
        yield {mode: row}
    if failures:
        raise SystemExit("\n".join(failures))


def _undisturbed_turn(contender: Contender, terms: Terms) -> Result:
    """One in which nothing is compiled for a new shape, as that would swamp the rate."""
    contender.warm_up()
    turns = (contender.take_turn() for _ in range(terms.steps // terms.turn))
    result = next((turn for turn in turns if not turn["compiled_graphs"]), None)
    contender.end()
    if result is None:
        raise ChildProcessError("it went on compiling, so it has no rate")
    return result


def fill_compiler_cache(recipe: str, device: str, modes: list[str]) -> None:
    """With two blocks, which compile to the same code as many do."""
    if "compiled" not in modes or device == "cpu":  # there it would save no time
        return
    terms = _terms(recipe, [*_overrides(recipe, device), "model.depth=2"], device, "compiled")
    terms.warm_up = terms.steps = terms.turn = 3
    for contender in [Contender(terms, *how) for how in _entrants(recipe, "compiled").values()]:
        contender.wait_until_built()
        contender.warm_up()
        contender.take_turn()
        contender.end()


def _missing(recipe: str) -> list[str]:
    return [name for name in EXTRAS[recipe] if not find_spec(name)]


def _entrants(recipe: str, mode: str) -> dict[str, list[str]]:
    loops = {f"{kind}_loop": ["ours", kind] for kind in ("bare", "guarded") if mode == "eager"}
    return {"ours": ["ours"]} | loops | ({} if _missing(recipe) else {"peer": [PEERS[recipe]]})


def _terms(recipe: str, overrides: list[str], device: str, mode: str) -> Terms:
    warm_up, turn = (10, 30) if device == "cuda" else (3, 4)
    steps = turn * (4 if mode == "compiled" else 1)
    compiles = f"trainer.compile={mode == 'compiled'}"
    return terms_of(recipe, [*overrides, compiles], warm_up, steps, turn)


def _overrides(recipe: str, device: str) -> list[str]:
    shared = [*SHARED, f"trainer.device={device}", "trainer.precision=auto"]
    if device == "cpu":
        shared += ["model.width=32", "model.depth=2", "model.heads=2"]
    # The batch grows with the memory, part of which the waiting contenders hold.
    gigabytes = torch.cuda.mem_get_info()[1] / 1e9 if device == "cuda" else 0
    if (
        recipe == "dit"
    ):  # 256 tokens, as of 256-pixel images after the VAE, with one channel for four
        batch = 64 if gigabytes > 70 else 16 if gigabytes > 35 else 4
        sizes = ["model=dit_xl", "model.swiglu=false", "data.image_size=32"]
        sizes += ["diffusion.objective=flow"]
        sizes += ["model.depth=12"] if 0 < gigabytes < 30 else []  # all 28 would not fit
        return [*sizes, *shared, f"data.batch_size={batch}"]
    seconds = 400 if gigabytes > 35 else 100 if gigabytes else 40
    sizes = ["model=conformer_l", "features.mels=80", f"data.batch_seconds={seconds}"]
    sizes += ["model.subsampling_channels=4"] if device == "cpu" else []
    return [*sizes, *shared, f"data.train={_write_corpus(seconds)}"]


def _write_corpus(count: int) -> Path:
    """The embedded digits, joined into FLAC utterances of up to 16 s, as LibriSpeech's are."""
    rng, manifest = np.random.default_rng(0), Path("train.jsonl").absolute()
    utterances = list(read_speech(SPOKEN_DIGITS, "train") or [])[:64]
    pieces = [(read_audio(u.clip, RATE).numpy(), u.text) for u in utterances]
    with manifest.open("w") as file:
        for number in range(count):
            order = [pieces[index] for index in rng.permutation(len(pieces))]
            ends = np.cumsum([len(audio) for audio, _ in order])
            audio, texts = zip(*order[: max(int(ends.searchsorted(16 * RATE)), 1)], strict=True)
            soundfile.write(f"{number}.flac", np.concatenate(audio), RATE)
            print(json.dumps({"audio": f"{number}.flac", "text": " ".join(texts)}), file=file)
    return manifest


if __name__ == "__main__":
    check, device, *modes = sys.argv[1:]
    kind, _, name = check.partition(":")
    if kind == "compile":
        fill_compiler_cache(name, device, modes)
    else:
        for results in race(name, device, modes):
            print(json.dumps(results), flush=True)
