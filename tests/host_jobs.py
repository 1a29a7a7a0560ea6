"""Small jobs for other libraries' loops. They run the same on one rank and on two."""

import json
import math

import torch
from torch import nn

from hosts import HOSTS, Job

STEPS, BATCH, ACCUMULATE = 14, 4, 2


class Network(nn.Module):
    """With buffers, dropout, and a root whose gradient is infinite where `root` is 0."""

    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))
        self.wide, self.head = nn.Linear(8, 8), nn.Linear(8, 1)
        self.gain = gain
        with torch.no_grad():  # beyond fp16 at a gain of 1e5, and the same function in fp32
            self.wide.weight *= gain

    def forward(self, x, y, root):
        error = self.head(self.wide(self.stem(x)) / self.gain)[:, 0].float() - y
        return {"loss": error.square().mean() + (root * (1 + error.square())).sqrt().mean()}


def rows(ranks=1, steps=STEPS):
    inputs = torch.randn(steps * ACCUMULATE * BATCH * ranks, 4, generator=torch.manual_seed(1))
    return [{"x": x, "y": x.sum() / 4, "root": torch.tensor(1.0)} for x in inputs]


def spoil(rows, fault, step, micro_batch=0, ranks=1, row=2):
    """On the last rank. Returns the row's number in that rank's step."""
    sample = rows[(((step - 1) * ACCUMULATE + micro_batch + 1) * ranks - 1) * BATCH + row]
    key, value = {"nan": ("x", math.nan), "root": ("root", 0.0), "spike": ("y", 300.0)}[fault]
    sample[key] = torch.full_like(sample[key], value)
    return micro_batch * BATCH + row


def run(host, folder, data=None, gain=1.0, **settings):
    """The job, how it ended, and the state of model and optimizer after each step."""
    states = []
    job = Job(Network(gain), data or rows(), folder, BATCH, ACCUMULATE, **settings)
    optimizer, scheduler = job.optimizer()
    job.optimizer = lambda: (optimizer, scheduler)
    job.after_step = lambda: states.append(flat_state(job.model, optimizer))
    torch.manual_seed(2)
    return job, HOSTS[host](job), states


def flat_state(model, optimizer):
    moments = [value for state in optimizer.state.values() for value in state.values()]
    return torch.cat([t.flatten().double().cpu() for t in (*model.state_dict().values(), *moments)])


def incidents(folder):
    return [json.loads(f.read_text()) for f in sorted(folder.glob("incidents/*/report.json"))]
