"""The starter recipe, with each of the mistakes that `check_recipe` should find."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from steadytrain import Losses, Stability
from steadytrain.starter.data import Points
from steadytrain.starter.model import Mlp
from steadytrain.starter.recipe import Classifier


def with_batches(name, change):
    class Changed(Points):
        def batch(self, indices, rngs, training):
            return change(super().batch(indices, rngs, training))

    def dataset(self, split):
        points = Classifier.dataset(self, split)
        return points and Changed(points.x, points.y, points.batch_size, points.jitter)

    return type(name, (Classifier,), {"dataset": dataset, "__module__": __name__})


def with_x(batch, x):
    return replace(batch, tensors=batch.tensors | {"x": x})


SameIds = with_batches("SameIds", lambda b: replace(b, ids=["a"] * len(b)))
TimeFirst = with_batches("TimeFirst", lambda b: with_x(b, b["x"].T))
GlobalNoise = with_batches("GlobalNoise", lambda b: with_x(b, b["x"] + np.random.rand()))
CentredBatch = with_batches("CentredBatch", lambda b: with_x(b, b["x"] - b["x"].mean(0)))
Blind = with_batches("Blind", lambda b: with_x(b, b["x"] * 0))


class MeanLoss(Classifier):
    def losses(self, model, batch):
        return Losses(super().losses(model, batch).values.mean())


class NoiseInLosses(Classifier):
    def losses(self, model, batch):
        return super().losses(model, with_x(batch, batch["x"] + torch.rand(2)))


class InPlace(Classifier):
    def losses(self, model, batch):
        batch["x"].mul_(2)
        return super().losses(model, batch)


class HidesNan(Classifier):
    def losses(self, model, batch):
        return super().losses(model, with_x(batch, batch["x"].nan_to_num()))


class NoAutocast(Classifier):
    def losses(self, model, batch):
        with torch.autocast("cpu", enabled=False):
            return super().losses(model, batch)


class CountsSteps(Classifier):
    steps = 0

    def losses(self, model, batch):
        self.steps += torch.is_grad_enabled()
        return Losses(super().losses(model, batch).values * (1 + 1 / (1 + self.steps)))


class UsesBatchNorm(Classifier):
    def build_model(self):
        return nn.Sequential(nn.BatchNorm1d(2), super().build_model())


class OwnFlags(Classifier):
    def build_model(self):
        return Mlp(self.config.model, 2, 3, Stability())


class NarrowsStream(Classifier):
    def build_model(self):
        model = super().build_model()
        model.blocks[0].register_forward_hook(lambda _, __, x: x @ torch.eye(16))
        return model


class ReadsFlagsOnce(Classifier):
    def build_model(self):
        model, widens = super().build_model(), self.config.stability.fp32_norm
        model.embed.register_forward_hook(lambda _, __, x: x.float() if widens else x)
        return model


class Detached(Classifier):
    def build_model(self):
        model = super().build_model()
        model.embed.register_forward_hook(lambda _, __, x: x.detach())
        return model


class SizesOutsideAssets(Classifier):
    def dataset(self, split):
        self.inputs = 2
        return super().dataset(split)

    def build_model(self):
        return Mlp(self.config.model, self.inputs, 3, self.config.stability)


class IntegerInputs(Classifier):
    """No flaw: a batch without floats, as of a language model."""

    def losses(self, model, batch):
        return super().losses(model, with_x(batch, torch.stack([batch["y"]] * 2, 1).float()))


class NextCommandNeedsData(Classifier):
    def dataset(self, split):
        self.example = "a point"
        return super().dataset(split)

    def next_command(self, run):
        return ["eval", run, self.example]
