"""Store tiny runs of this release under tests/released/VERSION. Never rewrite a released one."""

import shutil
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from safetensors.torch import save_file

import steadytrain
from steadytrain.stability.nested import tensors_in

REPO = Path(__file__).parents[1]
TINY = ["trainer.device=cpu", "trainer.max_steps=6", "model.width=8", "model.heads=2"]
TINY += ["model.depth=1", "checkpoint.keep=1"]
SPEECH = ["features.mels=4", "features.sample_rate=4000", "data.batch_seconds=8"]
OVERFLOWS = ["trainer.precision=fp16", "stability=none", "optim=adamw", "optim.lr=50"]
RUNS = {
    "asr_ctc": ["recipe=asr_ctc", *SPEECH, "model.subsampling_channels=2"],
    "speech_dit": ["recipe=speech_dit", *SPEECH],
    "dit": ["recipe=dit", "sampling.steps=2"],
    "incident": ["recipe=dit", "sampling.steps=2", *OVERFLOWS],
}


def store(name: str, out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, name)
        with suppress(steadytrain.TrainingError):
            steadytrain.train(*TINY, *RUNS[name], f"run.dir={run}")
        if name == "incident":
            run = min(run.glob("incidents/*"))
        # Nothing reads these back, and the names of event files hold the host's.
        unread = shutil.ignore_patterns("tensorboard", "report.html", ".lock")
        shutil.copytree(run, out, symlinks=True, ignore=unread)
        for file in out.iterdir():
            if file.suffix in (".json", ".yaml", ".log"):
                file.write_text(file.read_text().replace(scratch, "/runs").replace(str(REPO), ""))


def store_outputs(run: Path) -> None:
    """What the model computes today, for later releases to match."""
    trained = steadytrain.load(run, "trainer.device=cpu")
    signature = trained.recipe.signature()
    assert signature
    inputs = signature.examples[1]
    tensors = {f"input.{name}": tensor.contiguous() for name, tensor in inputs.items()}
    tensors["output"] = tensors_in(trained(**inputs))[0].contiguous()
    save_file(tensors, run.with_suffix(".safetensors"))


def main() -> None:
    folder = REPO / "tests/released" / version("steadytrain")
    folder.mkdir(parents=True)
    for name in RUNS:
        store(name, folder / name)
        if name != "incident":
            store_outputs(folder / name)


if __name__ == "__main__":
    main()
