"""Plain PyTorch models that know nothing of the flags, and a recipe that fine-tunes one."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from steadytrain import Losses
from steadytrain.starter.model import MlpConfig
from steadytrain.starter.recipe import Classifier, ClassifierConfig

WIDTH = 16
STORED = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.float8_e5m2,  # the kind whose range holds a planted bias
}


def mlp(massive=0.0):
    layers = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    layers[2].bias.data[:2] += torch.tensor([massive, massive / 3])
    return layers


class Block(nn.Module):
    def __init__(self, massive=30_000):
        super().__init__()
        self.a, self.b = nn.LayerNorm(WIDTH), mlp(massive)

    def forward(self, x, c):
        return x + self.b(self.a(x))


class Casts(Block):
    def forward(self, x, c):
        return (x + self.b(self.a(x))).to(self.b[0].weight.dtype)


class CastsLikeItsBranch(Block):
    def forward(self, x, c):
        branch = self.b(self.a(x))
        return (x.type_as(branch) + branch).transpose(0, 1).half().transpose(0, 1)


class Clips(Block):
    def forward(self, x, c):
        return torch.clamp(x + self.b(self.a(x)), min=-64_504, max=64_504)


class InPlace(Block):
    def forward(self, x, c):
        branch = self.b(self.a(x))
        branch += x
        return branch


class FunctionalNorm(Block):
    def forward(self, x, c):
        return x + self.b(functional.layer_norm(x, (WIDTH,), self.a.weight, self.a.bias))


class CheckpointsAMethod(Block):
    def forward(self, x, c):
        return checkpoint(self.inner, x, use_reentrant=False)

    def inner(self, x):
        return x + self.b(self.a(x))


class BranchOnly(Block):
    """The loop adds."""

    def forward(self, x, c):
        return self.b(self.a(x))


class Gated(Block):
    """With names that tell nothing."""

    def __init__(self, massive=2000, gate=50.0):
        super().__init__(massive)
        self.c = nn.Linear(WIDTH, 2 * WIDTH)
        self.c.weight.data[WIDTH : WIDTH + 2] = gate / WIDTH

    def forward(self, x, c):
        scale, gate = self.c(c.abs()).reshape(len(x), -1, 2 * WIDTH).chunk(2, -1)
        if x.ndim == 2:
            scale, gate = scale[:, 0], gate[:, 0]
        return x + gate * self.b(self.a(x) * (1 + scale))


class InlineAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.o.bias.data[:2] += torch.tensor([2000, 600])

    def forward(self, x, c):
        heads = (layer(self.a(x))[:, None] for layer in (self.q, self.k, self.v))
        return x + 50 * self.o(functional.scaled_dot_product_attention(*heads)[:, 0])


class Stack(nn.Module):
    def __init__(self, block=Block, inputs=WIDTH, outputs=WIDTH):
        super().__init__()
        self.first = nn.Linear(inputs, WIDTH)
        self.items = nn.ModuleList(block() for _ in range(3))
        self.last_norm, self.last = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, outputs)

    def forward(self, x, c=None):
        x = self.first(x)
        for item in self.items:
            x = x + item(x, c) if isinstance(item, BranchOnly) else item(x, c)
        return self.last(self.last_norm(x))


class Tuned(nn.Module):
    """A frozen stack, and a small trainable path around it."""

    def __init__(self, config, inputs, classes):
        super().__init__()
        self.adapter = nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, WIDTH))
        self.base = Stack(lambda: Block(config.massive)).requires_grad_(False)
        self.head = nn.Linear(WIDTH, classes)
        self.base.to(STORED[config.frozen])
        self.head.to(STORED[config.trainable])

    def forward(self, x):
        x = self.adapter(x)
        return self.head(x + self.base(x))


class TunedConfig(MlpConfig):
    frozen: str = "fp16"
    trainable: str = "fp32"
    massive: float = 0.0


class FineTuneConfig(ClassifierConfig):
    model: TunedConfig = TunedConfig()


class FineTune(Classifier):
    config_type = FineTuneConfig

    def build_model(self):
        return Tuned(self.config.model, *self.assets["sizes"])


class FunctionalCtc(Classifier):
    """Samples of class 0 get a transcript that is too long."""

    def losses(self, model, batch):
        log_probs = model(batch["x"]).float().log_softmax(-1).expand(2, -1, -1)
        lengths = torch.where(batch["y"] == 0, 3, 1)
        targets, frames = torch.ones(len(batch), 3, dtype=torch.long), torch.full_like(lengths, 2)
        return Losses(functional.ctc_loss(log_probs, targets, frames, lengths, reduction="none"))
