"""Calibration of the modules that call no linear layer for their matrices."""

import copy

import pytest
import torch
from pruning_support import (
    assert_same_state,
    error,
    pruned,
    tiny,
    token_calls,
    uneven,
    vector_calls,
)
from torch import nn

import maskforge.torch as mft
from maskforge import InputError
from maskforge.torch._calibration import _layerwise
from maskforge.torch._calibration._architectures import KEYS, MLP, VALUES
from maskforge.torch._calibration._pattern import is_two_of_four


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2
        )

    def forward(self, x):
        x = x.view(-1, 16, 32)
        return self.body(x, src_key_padding_mask=torch.zeros(x.shape[:2], dtype=torch.bool))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.LSTM(32, 32)

    def forward(self, x):
        return self.body(x.view(4, -1, 32))[0]


def routed(kind, **options):
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    model = tiny(kind, head_dim=16, num_hidden_layers=1, **sizes | options)
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.ndim == 3):
            weight.copy_(torch.stack([uneven(nn.Linear(*own.T.shape)).weight for own in weight]))
    return model


@pytest.mark.parametrize(("make", "permuted"), [(Encoder, [MLP, VALUES, KEYS]), (Recurrent, [])])
def test_attention_and_recurrent_modules_are_fitted(make, permuted):
    model, (*calls, x) = uneven(make()), vector_calls()
    got, report = pruned(model, 8, 0.5, calibration=calls, held_out=x)
    assert not report.skipped and "magnitude" not in str(report.notes)
    assert all(kind in str(report.notes) for kind in permuted) and "change" not in str(report.notes)
    assert error(got, model, x) == pytest.approx(report.quality.output_error, rel=1e-3)
    assert error(got, model, x) < 0.7 * error(pruned(model, 8, 0.5)[0], model, x)


@pytest.mark.parametrize(
    ("kind", "block"), [("mixtral", 8), ("mixtral", (24, 8)), ("gpt_oss", 8), ("llama4_text", 8)]
)
def test_fused_experts_are_fitted_and_permuted(kind, block):
    pytest.importorskip("transformers", "5.17")
    model, calls = routed(kind), token_calls()
    got, report = pruned(model, block, 0.5, calibration=calls, include="*.experts")
    assert f"Permuted: {MLP}." in report.notes and "magnitude" not in str(report.notes)
    plain, _ = pruned(model, block, 0.5, include="*.experts")
    with torch.no_grad():
        wanted, fitted, ruined = (own(**calls[-1]) for own in (model, got, plain))
    assert fitted.loss.item() == pytest.approx(report.quality.loss_after, rel=1e-4)
    assert (fitted.logits - wanted.logits).norm() < 0.7 * (ruined.logits - wanted.logits).norm()


def test_a_subclass_that_sparsify_converts_is_fitted():
    _, report = pruned(tiny("falcon"), 8, 0.5, calibration=token_calls())
    assert f"Permuted: {MLP}." in report.notes and "magnitude" not in str(report.notes)


@pytest.mark.parametrize("has_experts", [False, True])
def test_an_interruption_closes_the_modules_again(has_experts, tmp_path, monkeypatch):
    model = routed("mixtral") if has_experts else uneven(Encoder())
    calls, solve, solved = token_calls(2) if has_experts else vector_calls(2), _layerwise.solve, []
    before, (wanted, _) = copy.deepcopy(model), pruned(model, 8, 0.5, calibration=calls)

    def interrupting(*arguments):
        solved.append(1)
        if len(solved) == 6:  # between two experts
            raise KeyboardInterrupt
        return solve(*arguments)

    monkeypatch.setattr(_layerwise, "solve", interrupting)
    with pytest.raises(KeyboardInterrupt):
        mft.sparsify(model, 8, 0.5, calibration=calls, checkpoint=tmp_path, progress=False)
    assert_same_state(model, before)
    assert [*map(type, model.modules())] == [*map(type, before.modules())]
    assert_same_state(pruned(model, 8, 0.5, calibration=calls, checkpoint=tmp_path)[0], wanted)


def test_distill_trains_experts_and_keeps_their_zeros():
    pytest.importorskip("transformers", "5.17")
    teacher, calls = routed("mixtral", intermediate_size=32), token_calls(9, 8, 16)
    model = copy.deepcopy(teacher)
    mft.sparsify(model, 16, pattern="2:4", include="*.experts")
    with pytest.raises(InputError, match="masks are fixed"):
        mft.distill(model, teacher, calls, density=0.5)
    result = mft.distill(model, teacher, calls, steps=32, learning_rate=0.03, label_weight=0)
    assert result.after.output_error < 0.9 * result.before.output_error
    assert is_two_of_four(model.model.layers[0].mlp.experts.down.weight)
