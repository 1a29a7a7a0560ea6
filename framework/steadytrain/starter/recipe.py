"""The recipe: its config, its data, its model and a loss for each sample."""

from pydantic import NonNegativeFloat, PositiveInt
from torch import nn

from steadytrain import Config, DataConfig, InputError, Losses, Recipe
from steadytrain.data import Batch, Dataset, SplitName

from .data import Points, read_arrays, spirals
from .model import Mlp, MlpConfig


class PointsConfig(DataConfig):
    batch_size: PositiveInt = 64
    jitter: NonNegativeFloat = 0.0


class ClassifierConfig(Config):
    data: PointsConfig = PointsConfig()
    model: MlpConfig = MlpConfig()


class Classifier(Recipe[ClassifierConfig]):
    config_type = ClassifierConfig

    def dataset(self, split: SplitName) -> Dataset | None:
        data = self.config.data
        path = getattr(data, split)
        if data.root or isinstance(path, list):
            raise InputError("Give one .npz file each as data.train, data.valid and data.test.")
        if path is None and split != "train":
            return None  # the trainer then holds out some training data to validate on
        x, y = read_arrays(path) if path else spirals()
        # Assets are stored with the weights, so that the model can be built without its data.
        inputs, classes = self.assets.setdefault("sizes", [x.shape[1], int(y.max()) + 1])
        if x.shape[1] != inputs or not 0 <= y.min() <= y.max() < classes:
            raise InputError(f"{path} needs {inputs} features, and classes 0 to {classes - 1}.")
        return Points(x, y, data.batch_size, data.jitter)

    def build_model(self) -> nn.Module:
        inputs, classes = self.assets["sizes"]
        return Mlp(self.config.model, inputs, classes, self.config.stability)

    def losses(self, model: nn.Module, batch: Batch) -> Losses:
        logits, y = model(batch["x"]).float(), batch["y"]
        values = nn.functional.cross_entropy(logits, y, reduction="none")
        return Losses(values, metrics={"accuracy": logits.argmax(-1) == y})
