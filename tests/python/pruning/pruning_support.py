"""Small models whose channels differ in importance, as a trained model's do."""

import copy

import torch
from torch import nn

import maskforge.torch as mft

VOCABULARY = 48


def uneven(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                rows, cols = (torch.randn(side).mul(0.6).exp() for side in parameter.shape)
                parameter.normal_(std=0.08).mul_(rows[:, None]).mul_(cols)
            else:
                parameter.normal_(0 if "bias" in name else 1, 0.2)
    return model.eval()


def tiny(kind, head="AutoModelForCausalLM", **options):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if kind not in ("gpt2", "t5"):
        sizes |= {"intermediate_size": 64}
    config = transformers.AutoConfig.for_model(kind, **sizes | tokens | options)
    return uneven(getattr(transformers, head).from_config(config))


def token_calls(count=4, batch=8, length=24):
    every = torch.randint(3, VOCABULARY, (count, batch, length))
    return [{"input_ids": ids, "labels": ids} for ids in every]


def vector_calls(count=4, rows=128, width=32):
    """Their channels are correlated, so that a refit has something to work with."""
    mixing = torch.randn(width // 2, width) / 4
    return [
        torch.randn(rows, width // 2) @ mixing + torch.randn(rows, width) / 8 + 0.3
        for _ in range(count)
    ]


class Residual(nn.Module):
    def __init__(self, width=32, bias=True):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, 2 * width, bias), nn.Linear(2 * width, width, bias)

    def forward(self, x):
        return x + self.fc2(self.fc1(x).relu_())


def residual_stack(depth=3, **options):
    return uneven(nn.Sequential(*(Residual(**options) for _ in range(depth))))


def pruned(model, *arguments, **options):
    """A pruned copy with dense layers, which spares the compiles, and the report."""
    model = copy.deepcopy(model)
    report = mft.sparsify(model, *arguments, progress=False, **options)
    mft.densify(model)
    return model, report


@torch.no_grad()
def error(model, dense, x):
    return float((model(x) - dense(x)).norm() / dense(x).norm())


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
