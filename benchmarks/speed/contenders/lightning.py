"""Torchaudio's Conformer under Lightning, from files, with our bucketed batches."""

import itertools
from pathlib import Path
from typing import Any

import lightning
import soundfile
import torch
import torchaudio
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from benchmarks.speed.contenders.contest import Stopwatch, Terms
from steadytrain._util.seeding import order_rng
from steadytrain.batching.splits import load_splits
from steadytrain.data import read_speech
from steadytrain.recipe import load_recipe
from steadytrain.stability.kernels import without_cudnn_attention
from steadytrain_recipes.asr_ctc import AsrCtc

RATE = 16_000


class Speech(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, recipe: AsrCtc) -> None:
        rows = read_speech(Path(str(recipe.config.data.train)), "train")
        assert rows
        self.rows = [(u.clip.path, torch.tensor(recipe.tokenizer.encode(u.text)[0])) for u in rows]
        self.perturb = torchaudio.transforms.SpeedPerturbation(RATE, recipe.config.augment.speeds)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        path, tokens = self.rows[index]
        return self.perturb(torch.from_numpy(soundfile.read(path, dtype="float32")[0]))[0], tokens


def collate(rows: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    columns = [list(column) for column in zip(*rows, strict=True)]
    lengths = [torch.tensor([len(item) for item in column]) for column in columns]
    return [*(pad_sequence(column, True) for column in columns), *lengths]


class Asr(lightning.LightningModule):
    def __init__(self, terms: Terms, recipe: AsrCtc, stopwatch: Stopwatch) -> None:
        super().__init__()
        sizes, mels = terms.config["model"], recipe.config.features.mels
        width, channels = sizes["width"], sizes["subsampling_channels"]
        self.rate, self.stopwatch = terms.config["optim"]["lr"], stopwatch
        self.mel = torchaudio.transforms.MelSpectrogram(RATE, 512, 400, 160, n_mels=mels)
        self.augment = torchaudio.transforms.SpecAugment(2, 10, 2, mels // 7)
        self.subsample = nn.Sequential(
            nn.Conv2d(1, channels, 3, 2, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, 2, 1),
            nn.ReLU(inplace=True),
        )
        self.project = nn.Linear(channels * mels // 4, width)
        self.encoder = torchaudio.models.Conformer(
            width,
            sizes["heads"],
            width * sizes["mlp_ratio"],
            sizes["depth"],
            sizes["kernel"],
            sizes["dropout"],
        )
        for layer in self.encoder.conformer_layers if terms.config["trainer"]["compile"] else ():
            layer.compile(dynamic=True)  # or it would compile for length after length
        self.output = nn.Linear(width, recipe.tokenizer.classes)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        audio, tokens, samples, token_counts = batch
        with torch.autocast(audio.device.type, enabled=False):
            features = (self.mel(audio) + 1e-6).log()
        x = self.subsample(self.augment((features - features.mean(-1, keepdim=True))[:, None]))
        x, frames = self.encoder(self.project(x.flatten(1, 2).mT), (samples // 160 + 4) // 4)
        log_probs = self.output(x).float().log_softmax(-1).transpose(0, 1)
        return nn.functional.ctc_loss(log_probs, tokens, frames, token_counts, zero_infinity=True)

    def on_train_batch_end(self, outputs: Any, batch: list[Tensor], batch_idx: int) -> None:
        self.stopwatch(batch[2].sum() / RATE)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.rate, fused=True)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Lightning's own clipping refuses a fused optimizer in mixed precision.
        nn.utils.clip_grad_norm_(self.parameters(), 1.0, foreach=True)


def main(terms: Terms) -> None:
    stopwatch, recipe = Stopwatch(terms), load_recipe(terms.config)
    assert isinstance(recipe, AsrCtc)
    split = load_splits(recipe, ["train", "valid"])["train"]
    epochs = (split.batches(order_rng(0, epoch)) for epoch in itertools.count())
    batches = (epoch[number].tolist() for epoch in epochs for number in range(len(epoch)))
    loader = DataLoader(
        Speech(recipe),
        batch_sampler=list(itertools.islice(batches, terms.warm_up + terms.steps)),
        collate_fn=collate,
        num_workers=recipe.config.data.chosen_workers,
        pin_memory=terms.device == "cuda",
    )
    precision: Any = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[
        recipe.config.trainer.precision
    ]
    trainer = lightning.Trainer(
        accelerator=terms.device, devices=1, precision=precision, max_epochs=1, barebones=True
    )
    model = Asr(terms, recipe, stopwatch)
    stopwatch.built()
    with without_cudnn_attention():  # as we run, or its plans for new shapes would decide the race
        trainer.fit(model, loader)


if __name__ == "__main__":
    with (given := Terms.given()).peers_matmuls():
        main(given)
