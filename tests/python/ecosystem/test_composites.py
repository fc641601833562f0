"""Modules that hold or read matrices in their own way."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import maskforge.torch as mft
from maskforge import InputError
from support import RAGGED, dense_twin, on_each_device


def assert_computes_as_its_dense_twin(model, x, run=lambda model, x: model(x)):
    results = []
    for each in (model, dense_twin(model)):
        own = x.clone().requires_grad_()
        outputs = [
            y for y in tree_leaves(run(each, own)) if y is not None and y.is_floating_point()
        ]
        results.append((outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), own)))
    torch.testing.assert_close(*results)


@on_each_device
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 16, "batch_first": True}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
    ],
)
def test_recurrent_modules(kind, options, device):
    model = kind(32, 32, **options, device=device, dtype=torch.float64)
    names, x = [*model.state_dict()], torch.randn(4, 4, 32, device=device, dtype=torch.float64)
    report = mft.sparsify(model, 16, 1.0)
    assert isinstance(model, kind) and not report.skipped
    assert len(report.converted) == sum(name.startswith("weight") for name in names)
    assert type(dense_twin(model)) is kind and [*dense_twin(model).state_dict()] == names

    def packed(model, x):
        rows = pack_padded_sequence(x, [2, 4, 1, 3], model.batch_first, enforce_sorted=False)
        output, state = model(rows, model(x)[1])
        return output.data, state

    assert_computes_as_its_dense_twin(model, x, packed)
    assert_computes_as_its_dense_twin(model, x[0], lambda model, x: model(x, model(x)[1]))
    assert_computes_as_its_dense_twin(pickle.loads(pickle.dumps(model)), x)
    with pytest.raises(InputError, match="initial state"):
        model(x, model(x[:2, :2])[1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 16, "add_bias_kv": True, "add_zero_attn": True},
    ],
)
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(options, need_weights):
    model, x = nn.MultiheadAttention(32, 2, **options), torch.randn(3, 3, 32)
    if model.in_proj_bias is not None:
        nn.init.normal_(model.in_proj_bias)
    assert len(mft.sparsify(model, 16, 0.5).converted) == 4
    causal = torch.ones(3, 3, dtype=torch.bool).triu(1)
    padding = torch.tensor([[False, False, True]]).expand(3, -1)
    for input, more in (
        (x, {}),
        (x, {"attn_mask": causal, "is_causal": True}),
        (x, {"attn_mask": causal, "key_padding_mask": padding}),
        (x, {"attn_mask": torch.randn(6, 3, 3), "average_attn_weights": False}),
        (x[0], {"key_padding_mask": padding[0]}),
    ):

        def run(model, x, more=more):
            return model(x, x[..., : model.kdim].cos(), x.sin(), need_weights=need_weights, **more)

        assert_computes_as_its_dense_twin(model, input, run)


def new_network():
    return nn.ModuleDict({"rnn": nn.GRU(32, 32), "attention": nn.MultiheadAttention(32, 2)})


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_their_checkpoints_load_either_way(tmp_path, device):
    dense, sparse = new_network(), new_network()
    mft.sparsify(sparse, 16, 0.5, exclude="attention.k_proj")
    with torch.device(device):
        model = new_network()
    for saved in (sparse, dense):
        mft.save(saved, tmp_path / "m.safetensors")
        mft.load(model, tmp_path / "m.safetensors")
        torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    sparse.load_state_dict(dense_twin(sparse).state_dict())
    assert isinstance(sparse.rnn.ih_l0, mft.BlockSparseLinear)
    sparse.load_state_dict(dense.state_dict())
    torch.testing.assert_close(sparse.state_dict(), dense.state_dict(), rtol=0, atol=0)


def test_an_optimiser_from_before_is_refused():
    model = new_network()
    optimizer = torch.optim.SGD(model.parameters())
    mft.sparsify(model, 16, 0.5, include="attention.q_proj")
    with pytest.raises(InputError, match="make the optimiser anew"):
        optimizer.step()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.plain = nn.Linear(32, 32), nn.Linear(32, 32)
        self.inner = nn.ModuleDict({"deep": nn.Linear(32, 32)})
        self.rnn, self.convolution = nn.GRU(32, 32), nn.Conv1d(3, 3, 1)
        nn.init.orthogonal_(self.plain.weight)

    def forward(self, x):
        x = self.plain(x.to(self.plain.weight.dtype)) @ self.inner.deep.weight
        return self.own(self._back(x)) + self.rnn.weight_hh_l0[0]

    def _back(self, x):
        return x @ self.own.weight


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(32, 32)])

    def forward(self, x):
        return sum(x @ layer.weight for layer in self.layers)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(27, 22)

    def forward(self, x):
        return self.layer(x) @ self.layer.weight


def test_a_compiled_reader_follows_the_mask():
    model, x = Twice(), torch.randn(3, 27)
    mft.sparsify(model, masks={"layer": RAGGED})
    compiled = torch.compile(model, backend="eager", fullgraph=torch.__version__ >= "2.11")
    for density in (0.5, 0.25):
        mft.prune(model, density)
        torch.testing.assert_close(compiled(x), dense_twin(model)(x))


def test_code_that_reads_a_weight_gets_the_matrix_or_keeps_its_layer():
    model, x = nn.Sequential(Reader(), Loop()), torch.randn(3, 32)
    report = mft.sparsify(model, 16, 0.5)
    assert [*report.converted] == ["0.own", "0.plain"]
    assert {name: reason.split(";")[0] for name, reason in report.skipped.items()} == {
        **dict.fromkeys(
            ["0.inner.deep", "0.rnn.ih_l0", "0.rnn.hh_l0"], "Reader reads its weight as a matrix"
        ),
        "1.layers.0": "Loop reads its weight as a matrix",
        "0.convolution": "it is narrower than a block",
    }
    assert_computes_as_its_dense_twin(copy.deepcopy(model), x)
    with pytest.raises(InputError):
        model(x[:, :5])
    assert isinstance(model[0].own, mft.BlockSparseLinear)
    assert not dense_twin(model)[0]._forward_hooks
    mft.quantize(model, "int8")
    assert_computes_as_its_dense_twin(model, x)
