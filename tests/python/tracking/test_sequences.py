"""Random sequences of all that users do to a model, against a dense twin under the same masks."""

import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import maskforge.torch as mft
from maskforge import Mask
from support import elements

SIZE, BLOCK, DECAY = 16, 4, 0.75
LAYERS = (0, 2)


def dense_model():
    return nn.Sequential(nn.Linear(SIZE, SIZE), nn.Tanh(), nn.Linear(SIZE, SIZE)).double()


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), 0.05)


def close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-9)


class Twin:
    """Dense layers. A dropped block loses its values, its momentum and its average."""

    def __init__(self, model):
        self.model = copy.deepcopy(model)
        self.optimizer = new_optimizer(self.model)
        self.masks = {i: torch.ones(SIZE, SIZE, dtype=torch.bool) for i in LAYERS}
        self.average = None
        self.average_masks = None

    @torch.no_grad()
    def set_masks(self, masks):
        for i, mask in masks.items():
            weight, self.masks[i] = self.model[i].weight, mask
            weight *= mask
            for key, value in self.optimizer.state.get(weight, {}).items():
                value *= 1 if key == "step" else mask

    def step(self, x):
        self.optimizer.zero_grad()
        self.model(x).square().sum().backward()
        for i in LAYERS:
            self.model[i].weight.grad *= self.masks[i]
        self.optimizer.step()

    @torch.no_grad()
    def update_average(self):
        if self.average is None:
            self.average = copy.deepcopy(self.model)
        for own, new in zip(self.average.parameters(), self.model.parameters(), strict=True):
            own.lerp_(new, 1 - DECAY)
        for i in LAYERS:
            self.average[i].weight *= self.masks[i]


class Run:
    def __init__(self, seed, folder):
        self.random, self.file = random.Random(seed), folder / "model.safetensors"
        torch.manual_seed(seed)
        self.model = dense_model()
        self.twin = Twin(self.model)
        mft.sparsify(self.model, BLOCK, 0.75)
        self.optimizer = new_optimizer(self.model)
        self.take_masks()
        self.is_compiled, self.saved, self.average, self.bystanders = False, None, None, []
        self.kind_of_average = self.random.choice(["class", "parameters", "state"])

    def take_masks(self):
        self.twin.set_masks({i: elements(self.model[i].mask) for i in LAYERS})

    def call(self, x):
        return COMPILED(self.model, x) if self.is_compiled else self.model(x)

    def backward_and_step(self):
        x = torch.randn(5, SIZE, dtype=torch.float64)
        self.optimizer.zero_grad()
        self.call(x).square().sum().backward()
        self.optimizer.step()
        self.twin.step(x)

    def train(self):
        mft.unfreeze(self.model)
        self.backward_and_step()

    def prune(self):
        mft.unfreeze(self.model)
        mft.prune(self.model, max(self.model[0].mask.density - 0.125, 0.25))
        self.take_masks()

    def regrow(self):
        mft.unfreeze(self.model)
        grow = self.random.choice(["gradient", "random"])
        with mft.Regrowth(self.model, None, end=99, every=1, grow=grow).step(1):
            self.backward_and_step()
        self.take_masks()

    def set_mask(self):
        mft.unfreeze(self.model)
        layer = self.model[self.random.choice(LAYERS)]
        count = self.random.randint(1, layer.capacity)
        layer.set_mask(Mask.from_grid(torch.randperm(16).view(4, 4) < count, BLOCK))
        self.take_masks()

    def reorder(self):
        mft.unfreeze(self.model)
        for i in LAYERS:
            self.model[i].set_capacity(self.model[i].capacity)

    def freeze(self):
        mft.freeze(self.model)

    def compile(self):
        self.is_compiled = not self.is_compiled

    def save(self):
        mft.save(self.model, self.file)
        stream = io.BytesIO()
        torch.save(self.optimizer.state_dict(), stream)
        self.saved = stream.getvalue(), copy.deepcopy(self.twin)

    def load(self):
        if self.saved is None:
            return
        if self.random.random() < 0.5:
            self.model = dense_model()
            mft.load(self.model, self.file)
            self.optimizer = new_optimizer(self.model)
        else:
            mft.load(self.model, self.file)
        self.optimizer.load_state_dict(torch.load(io.BytesIO(self.saved[0])))
        self.twin = copy.deepcopy(self.saved[1])
        self.average = self.twin.average = None

    def copy(self):
        self.bystanders.append((self.model, copy.deepcopy(self.twin.model)))
        both = self.model, self.optimizer
        if self.random.random() < 0.5:
            self.model, self.optimizer = copy.deepcopy(both)
        else:
            stream = io.BytesIO()
            torch.save(both, stream)
            loaded = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
            self.model, self.optimizer = loaded

    def update_average(self):
        mft.unfreeze(self.model)
        if self.average is None:
            self.average = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
        with torch.no_grad():
            own, model = self.average.module, self.model
            if self.kind_of_average == "class":
                self.average.update_parameters(model)
            elif self.kind_of_average == "parameters":
                for old, new in zip(own.parameters(), model.parameters(), strict=True):
                    old.data.mul_(DECAY).add_(new, alpha=1 - DECAY)
            else:
                pairs = zip(own.state_dict().values(), model.state_dict().values(), strict=True)
                for old, new in pairs:
                    old.copy_(DECAY * old + (1 - DECAY) * new)
        self.twin.update_average()

    @torch.no_grad()
    def check(self):
        x = torch.randn(3, SIZE, dtype=torch.float64)
        close(self.call(x), self.twin.model(x))
        for i in LAYERS:
            close(self.model[i].to_dense(), self.twin.model[i].weight)
        if self.average is not None:
            close(self.average(x), self.twin.average(x))
        for model, twin in self.bystanders[-2:]:
            close(model(x), twin(x))


COMPILED = torch.compile(lambda model, x: model(x), fullgraph=True, backend="aot_eager")
ACTIONS = {
    **dict.fromkeys(("train", "update_average"), 3),
    **dict.fromkeys(("regrow", "set_mask"), 2),
    **dict.fromkeys(("prune", "reorder", "freeze", "compile", "save", "load", "copy"), 1),
}


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_matches_the_masked_dense_twin(seed, tmp_path):
    torch._dynamo.reset()
    run, done = Run(seed, tmp_path), []
    with torch._dynamo.config.patch(cache_size_limit=64):
        for action in run.random.choices([*ACTIONS], [*ACTIONS.values()], k=40):
            done.append(action)
            try:
                getattr(run, action)()
                # A look at a layer makes it catch up, which must not be needed.
                if run.random.random() < 0.5:
                    run.check()
            except Exception as error:
                pytest.fail(f"after {' '.join(done)}: {error}")
        run.check()
