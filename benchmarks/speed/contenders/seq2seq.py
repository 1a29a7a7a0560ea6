"""Whisper under transformers' Seq2SeqTrainer, with its features computed beforehand."""

import tempfile
from itertools import islice
from typing import Any

import torch
import torch.utils.tensorboard  # our imports include it
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TrainerCallback,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

from benchmarks.speed.contenders.contest import Stopwatch, Terms
from steadytrain.data import read_audio, read_speech


class Timed(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:  # type: ignore[override]
        stopwatch.built()

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:  # type: ignore[override]
        stopwatch(args.per_device_train_batch_size)


def collate(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    features, labels = ([row[key] for row in rows] for key in ("input_features", "labels"))
    return {"input_features": torch.stack(features), "labels": pad_sequence(labels, True, -100)}


def main() -> None:
    config = terms.config
    name, size = config["model"]["pretrained"], config["data"]["batch_size"]
    processor = WhisperProcessor.from_pretrained(name, language="en", task="transcribe")
    rows = []
    for utterance in islice(read_speech(config["data"]["train"], "train") or (), 4 * size):
        audio = read_audio(utterance.clip, 16_000).numpy()
        found = processor(audio, sampling_rate=16_000, text=utterance.text, return_tensors="pt")
        rows.append({"input_features": found.input_features[0], "labels": found.labels[0, 1:]})
    model: Any = WhisperForConditionalGeneration.from_pretrained(name)
    if rank := config["model"]["lora_rank"]:
        import peft

        modules = config["model"]["lora_modules"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=modules))
    precision = config["trainer"]["precision"]
    with tempfile.TemporaryDirectory() as scratch, terms.peers_matmuls():
        arguments = Seq2SeqTrainingArguments(
            scratch,
            per_device_train_batch_size=size,
            learning_rate=config["optim"]["lr"],
            max_steps=100_000,
            bf16=precision == "bf16",
            fp16=precision == "fp16",
            use_cpu=terms.device == "cpu",
            remove_unused_columns=False,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        )
        Seq2SeqTrainer(model, arguments, collate, rows, callbacks=[Timed()]).train()  # type: ignore[arg-type]


if __name__ == "__main__":
    terms = Terms.given()
    stopwatch = Stopwatch(terms)
    main()
