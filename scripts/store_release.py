"""Store tiny runs of this release under tests/released/VERSION. Never rewrite a released one."""

import importlib
import io
import shutil
import sys
import tarfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import save_file

import steadytrain
from steadytrain._util.tensors import tensors_in
from steadytrain.cli import main as run_command
from steadytrain.data import read_speech
from steadytrain_recipes import SPOKEN_DIGITS

REPO = Path(__file__).parents[1]
SCRATCH = Path("/tmp/steadytrain-release")  # the weights' metadata holds the inputs' paths
INPUTS = SCRATCH / "inputs"
SHORT = ["trainer.device=cpu", "trainer.max_steps=6", "checkpoint.keep=1"]
TINY = ["model.width=8", "model.heads=2", "model.depth=1"]
SPEECH = [*TINY, "features.mels=4", "features.sample_rate=4000", "data.batch_seconds=8"]
DIT = ["recipe=dit", *TINY, "sampling.steps=2"]
LORA = ["model.lora_rank=2", "trainer.precision=fp32", "optim.lr=1e-2"]
RUNS = {
    "asr_ctc": ["recipe=asr_ctc", *SPEECH, "model.subsampling_channels=2"],
    "speech_dit": ["recipe=speech_dit", *SPEECH],
    "dit": DIT,
    "incident": [*DIT, "trainer.precision=fp16", "stability=none", "optim=adamw", "optim.lr=50"],
    "whisper": [
        *("recipe=whisper", *LORA, "model.lora_modules=[q_proj]", "model.language=en"),
        *(f"model.pretrained={INPUTS}/whisper/base", f"data.train={INPUTS}/whisper/data"),
    ],
    "text_to_image": [
        *("recipe=text_to_image", *LORA, "model.lora_modules=[to_q]", "data.resolution=16"),
        *("text_encoder.max_tokens=48", "sampling.previews=false"),
        f"model.pretrained={INPUTS}/text_to_image/base",
        f"data.train={INPUTS}/text_to_image/data",
    ],
}
RUNS["whisper_incident"] = [*RUNS["whisper"], "trainer.precision=fp16", "stability=none"]
RUNS["whisper_incident"] += ["optim.lr=1e4"]
EXPORTED = ("asr_ctc", "whisper", "text_to_image")


def write_inputs() -> None:
    """A LoRA's run opens only with its base, so that is stored too."""
    sys.path[:0] = [str(REPO / "tests/fixtures")]
    models, pipelines, helpers = map(
        importlib.import_module, ["speech_models", "pipelines", "helpers"]
    )
    torch.manual_seed(0)
    models.write_whisper(INPUTS / "whisper/base")
    pipelines.save(pipelines.flux(), INPUTS / "text_to_image/base")
    helpers.write_captioned(INPUTS / "text_to_image/data")
    words = [u for u in read_speech(SPOKEN_DIGITS, "test") or () if " " not in u.text][:8]
    (INPUTS / "whisper/data").mkdir()
    with tarfile.open(INPUTS / "whisper/data/0.tar", "w") as tar:
        for word in words:
            members = {"opus": Path(word.clip.path).read_bytes(), "txt": word.text.encode()}
            for suffix, content in members.items():
                (member := tarfile.TarInfo(f"{word.id}.{suffix}")).size = len(content)
                tar.addfile(member, io.BytesIO(content))


def store(name: str, out: Path) -> None:
    run = SCRATCH / name
    with suppress(steadytrain.TrainingError):
        steadytrain.train(*SHORT, *RUNS[name], f"run.dir={run}")
    if name.endswith("incident"):
        run = min(run.glob("incidents/*"))
    else:
        store_outputs(run, out.with_suffix(".safetensors"))
    if name in EXPORTED:
        assert not run_command(["export", str(run), "--out", f"{out.parent}/exports/{name}"])
    # Nothing reads these back, and the names of event files hold the host's.
    unread = shutil.ignore_patterns("tensorboard", "report.html", ".lock")
    shutil.copytree(run, out, symlinks=True, ignore=unread)
    for file in [*out.iterdir(), *out.glob("results/*")]:
        if file.suffix in (".json", ".jsonl", ".yaml", ".log"):
            file.write_text(file.read_text().replace(str(REPO), ""))


def store_outputs(run: Path, file: Path) -> None:
    """What the model computes today, for later releases to match."""
    trained = steadytrain.load(run, "trainer.device=cpu")
    if isinstance(signature := trained.recipe.signature(), steadytrain.Signature):
        inputs = signature.examples[1]
        tensors = {f"input.{name}": tensor.contiguous() for name, tensor in inputs.items()}
        tensors["output"] = tensors_in(trained(**inputs))[0].contiguous()
        save_file(tensors, file)


def main() -> None:
    folder = REPO / "tests/released" / version("steadytrain")
    folder.mkdir(parents=True)
    SCRATCH.mkdir()
    try:
        write_inputs()
        shutil.copytree(INPUTS, folder / "inputs")
        for name in RUNS:
            store(name, folder / name)
    finally:
        shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
