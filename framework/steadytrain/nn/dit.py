"""The blocks of a diffusion transformer with adaLN-Zero, for any sequence of tokens."""

from torch import Tensor, nn

from steadytrain.nn.attention import FeedForward, SelfAttention
from steadytrain.nn.linear import Linear
from steadytrain.nn.modulation import Modulation, modulate, modulate_into
from steadytrain.nn.norms import LayerNorm
from steadytrain.nn.residual import ResidualAdd
from steadytrain.nn.weight_casts import cast_together
from steadytrain.stability.flags import Stability


class DiTBlock(nn.Module):
    """Starts as the identity, because its gates start at zero."""

    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int,
        stability: Stability,
        qk_norm: bool = False,
        swiglu: bool = False,
    ) -> None:
        super().__init__()
        self.modulation = Modulation(width, 6, stability)
        self.attention_norm = LayerNorm(width, stability, affine=False)
        self.attention = SelfAttention(width, heads, stability, qk_norm)
        self.attention_add = ResidualAdd(stability)
        self.mlp_norm = LayerNorm(width, stability, affine=False)
        self.mlp = FeedForward(width, hidden, swiglu)
        self.mlp_add = ResidualAdd(stability)

    def forward(
        self, x: Tensor, condition: Tensor, mask: Tensor | None = None, angles: Tensor | None = None
    ) -> Tensor:
        """`mask` and `angles` are as for `SelfAttention`."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)
        with cast_together(x, self.attention, self.mlp) as dtype:
            normed = modulate_into(dtype, self.attention_norm(x), shift, scale)
            x = self.attention_add(x, self.attention(normed, mask, angles), gate)
            normed = modulate_into(dtype, self.mlp_norm(x), mlp_shift, mlp_scale)
            return self.mlp_add(x, self.mlp(normed), mlp_gate)


class DiTOutput(nn.Module):
    """The final layer. It starts by predicting zero."""

    def __init__(self, width: int, outputs: int, stability: Stability) -> None:
        super().__init__()
        self.modulation = Modulation(width, 2, stability)
        self.norm = LayerNorm(width, stability, affine=False)
        self.project = Linear(width, outputs)
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.project.bias)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.project(modulate(self.norm(x), *self.modulation(condition)))
