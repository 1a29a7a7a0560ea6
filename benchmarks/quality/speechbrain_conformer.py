"""Train SpeechBrain's Conformer with CTC for some minutes, as the peer in `speech_race`.

The front end, encoder, augmentation, batching, loss and decoder are SpeechBrain's own. Three
things favour it over its LibriSpeech recipe: the rate decays to zero as the time ends, decoded
audio stays in memory, and validation is off the clock. It prints a JSON line for each validation.
"""

import argparse
import json
import random
import time
from collections.abc import Iterator
from functools import cache
from typing import Any

import jiwer
import speechbrain
import torch
from speechbrain.augment import augmenter, freq_domain, time_domain
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.dataio.sampler import DynamicBatchSampler
from speechbrain.decoders import ctc_greedy_decode
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
from speechbrain.nnet.losses import ctc_loss
from speechbrain.processing.features import InputNormalization
from speechbrain.utils.data_utils import batch_pad_right
from torch import Tensor, nn

from steadytrain.data import Utterance, Utterances, read_audio, read_speech
from steadytrain.distributed.device import has_bf16_units

RATE, WARMUP, VALIDATIONS = 16_000, 0.1, 6


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--minutes", type=float, default=12)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--batch-seconds", type=float, default=32)
    parser.add_argument("--mels", type=int, default=40)
    parser.add_argument("--channels", type=int, default=32)
    parser.add_argument("--kernel", type=int, default=15)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--masks-after", type=float, default=0.0, help="a share of the time")
    parser.add_argument("--attention", default="RoPEMHA", choices=["RoPEMHA", "RelPosMHAXL"])
    fastest = "bf16" if has_bf16_units(torch.device("cpu")) else "fp32"
    parser.add_argument("--precision", default=fastest, choices=["bf16", "fp32"])
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


class Recognizer(nn.Module):
    def __init__(self, args: argparse.Namespace, classes: int) -> None:
        super().__init__()
        self.is_bf16 = args.precision == "bf16"
        self.fbank = Fbank(sample_rate=RATE, n_fft=512, n_mels=args.mels)
        self.normalize = InputNormalization(norm_type="global", update_until_epoch=4)
        # Masks as narrow as those of our own recipe, which suit a small model.
        masks = [
            freq_domain.SpectrogramDrop(1, 10, 2, 8, replace="zeros", dim=1),
            freq_domain.SpectrogramDrop(1, args.mels // 7, 1, 2, replace="zeros", dim=2),
        ]
        self.masks = augmenter.Augmenter(
            min_augmentations=2, max_augmentations=2, augmentations=masks
        )
        self.front = ConvolutionFrontEnd(
            (8, 10, args.mels), 2, 1, (args.channels,) * 2, (3, 3), (2, 2), residuals=(False, False)
        )
        self.encoder = TransformerASR(
            classes,
            args.channels * args.mels // 4,
            d_model=args.width,
            nhead=4,
            num_encoder_layers=args.depth,
            num_decoder_layers=0,
            d_ffn=4 * args.width,
            dropout=args.dropout,
            activation=nn.GELU,
            kernel_size=args.kernel,
            encoder_module="conformer",
            attention_type=args.attention,
            normalize_before=True,
            causal=False,
        )
        self.head = nn.Linear(args.width, classes)

    def forward(self, audio: Tensor, shares: Tensor, epoch: int, masks: bool = False) -> Tensor:
        x = self.normalize(self.fbank(audio), shares, epoch=epoch)
        if masks:
            x = self.masks(x, shares)[0]
        with torch.autocast("cpu", torch.bfloat16, self.is_bf16):
            logits = self.head(self.encoder.encode(self.front(x), shares))
        return logits.float().log_softmax(-1)


@cache
def waveform(utterance: Utterance) -> Tensor:
    return read_audio(utterance.clip, RATE)


def batches(utterances: Utterances, seconds: float, seed: int) -> Iterator[tuple[int, Any]]:
    durations = utterances.seconds.tolist()
    rows = DynamicItemDataset({str(n): {"duration": d} for n, d in enumerate(durations)})
    sampler = DynamicBatchSampler(rows, max(seconds, *durations), num_buckets=40, seed=seed)
    for epoch in range(1, 1_000_000):
        sampler.set_epoch(epoch)
        yield from ((epoch, [utterances[index] for index in batch]) for batch in sampler)


@torch.no_grad()
def error_rates(model: Recognizer, utterances: Utterances, labels: str) -> dict[str, float]:
    model.eval()
    said, whole = [], torch.ones(1)
    for utterance in utterances:
        [path] = ctc_greedy_decode(model(waveform(utterance)[None], whole, 99), whole, blank_id=0)
        said.append(" ".join("".join(labels[token] for token in path).split()))
    model.train()
    texts = [utterance.text for utterance in utterances]
    return {"cer": jiwer.cer(texts, said), "wer": jiwer.wer(texts, said)}


def main() -> None:
    args = parse()
    speechbrain.utils.seed_everything(args.seed, verbose=False)
    train, valid = read_speech(args.train, "train"), read_speech(args.valid, "valid")
    assert train and valid
    labels = "\0" + "".join(sorted({letter for u in train for letter in u.text}))
    model = Recognizer(args, len(labels))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), eps=1e-9, fused=True)
    speeds = [time_domain.SpeedPerturb(RATE, [speed]) for speed in (90, 100, 110)]
    spent, validations = 0.0, 0
    for step, (epoch, batch) in enumerate(batches(train, args.batch_seconds, args.seed), 1):
        start, done = time.perf_counter(), spent / 60 / args.minutes
        optimizer.param_groups[0]["lr"] = args.lr * min(done / WARMUP, (1 - done) / (1 - WARMUP))
        audio, shares = batch_pad_right([waveform(u) for u in batch])
        tokens, counts = batch_pad_right([torch.tensor([*map(labels.find, u.text)]) for u in batch])
        log_probs = model(random.choice(speeds)(audio), shares, epoch, done >= args.masks_after)
        ctc_loss(log_probs, tokens, shares, counts, blank_index=0).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()
        spent += time.perf_counter() - start
        if spent / 60 / args.minutes * VALIDATIONS >= validations + 1:
            validations += 1
            point = {"minutes": spent / 60, "step": step, "epoch": epoch}
            print(json.dumps(point | error_rates(model, valid, labels)), flush=True)
            if validations == VALIDATIONS:
                return


if __name__ == "__main__":
    main()
