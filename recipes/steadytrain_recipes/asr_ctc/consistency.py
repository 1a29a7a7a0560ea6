"""CR-CTC (Yao et al., 2024): two views of an utterance, with other masks, have to agree."""

from torch import Tensor

from steadytrain.nn import length_mask


def disagreement(first: Tensor, second: Tensor, frames: Tensor) -> Tensor:
    """Each utterance's KL divergence between two views' logits, summed over its frames.

    It is the mean of both directions. In each, the view that teaches gets no gradient.
    """
    a, b = first.float().log_softmax(-1), second.float().log_softmax(-1)
    both = a.detach().exp() * (a.detach() - b) + b.detach().exp() * (b.detach() - a)
    return both.sum(-1).where(length_mask(frames, a.shape[1]), 0).sum(1) / 2
