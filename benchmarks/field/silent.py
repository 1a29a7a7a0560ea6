"""Faults of the optimizer or the compiler, and those that leave a step finite."""

from typing import Any

import torch
from torch import Tensor, nn

from field.case import Case, case
from field.parts import (
    Recogniser,
    add_lora,
    ctc_with,
    joined_targets,
    own_loss,
    tiny_whisper,
    whisper_batch,
)


@case
def adam_in_fp16() -> Case:
    """bitsandbytes 1756, CLIP 40: the first AdamW step on fp16 weights."""

    def after_one_update(eps: float) -> Any:
        torch.manual_seed(0)
        model, batch = tiny_whisper().half(), whisper_batch(4, torch.float16)
        own_loss(model, batch).backward()
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
        torch.optim.AdamW(model.parameters(), lr=1e-5, eps=eps).step()
        model.zero_grad()
        return model

    return Case(
        after_one_update(1e-8),
        own_loss,
        whisper_batch(4, torch.float16),
        "fp16",
        None,
        [],
        cause="non_finite_weights",
        clue="optimi[sz]er|Adam|master",
    )


@case
def bf16_updates_vanish() -> Case:
    """speculators 765, unsloth-zoo 680: in pure bf16, norm weights never move."""

    return Case(
        tiny_whisper().bfloat16(),
        own_loss,
        whisper_batch(4, torch.bfloat16),
        "bf16",
        None,
        [],
        clue="update|master",
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-4),
    )


@case
def checkpointing_cuts_lora() -> Case:
    """LoRA 120, lora 26: reentrant checkpointing leaves the encoder's adapters with no gradient."""
    model = add_lora(tiny_whisper(), ["q_proj", "v_proj"])
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.model.decoder.embed_tokens.register_forward_hook(
        lambda module, args, output: output.requires_grad_()
    )

    return Case(model, own_loss, whisper_batch(4), "bf16", None, [], clue="no gradient")


@case
def ctc_without_log_softmax() -> Case:
    """pytorch 52241, PyTorch forums 200771: CTC is given scores that are not log-probabilities."""
    batch = joined_targets(torch.randn(4, 40, 16), [40, 36, 34, 30], [6, 5, 7, 4])
    return Case(
        Recogniser(),
        ctc_with(nn.CTCLoss(), lambda x: x),
        batch,
        "fp32",
        None,
        [],
        clue="log.softmax|normali[sz]ed",
    )


@case
def nan_only_when_compiled() -> Case:
    """pytorch 114109, lerobot 4178.

    NaN only under torch.compile. A faulty backend stands in for inductor.
    """

    def careless(graph: Any, inputs: Any) -> Any:
        for node in graph.graph.nodes:
            if node.target is torch.softmax:
                node.target = softmax_without_shift
        graph.recompile()
        return graph.forward

    class Pool(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.score = nn.Linear(16, 1)
            nn.init.constant_(self.score.bias, 100)

        def forward(self, x: Tensor) -> Any:
            return (x * torch.softmax(self.score(x), 1)).sum(1)

    return Case(
        torch.compile(Pool(), backend=careless),
        lambda m, b: m(b).square().mean(),
        torch.randn(4, 10, 16),
        "fp32",
        None,
        [],
        clue="compile",
    )


def softmax_without_shift(x: Tensor, dim: int) -> Tensor:
    return x.exp() / x.exp().sum(dim, keepdim=True)
