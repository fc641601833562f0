import copy

import pytest
import torch
from pruning_support import (
    Residual,
    assert_same_state,
    error,
    pruned,
    residual_stack,
    tiny,
    token_calls,
    uneven,
    vector_calls,
)
from torch import nn

from maskforge.torch._calibration import _architectures
from maskforge.torch._calibration._architectures import KEYS, MLP, RESIDUAL, VALUES
from maskforge.torch._calibration._bases import in_bases
from maskforge.torch._calibration._permutation import Permutation

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


@pytest.mark.parametrize(
    ("kind", "head", "options", "wanted"),
    [
        ("gpt2", "AutoModelForCausalLM", {}, {MLP, VALUES, KEYS, RESIDUAL}),
        *(
            (kind, "AutoModelForCausalLM", GROUPED, {MLP, VALUES, RESIDUAL})
            for kind in ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3")
        ),
        ("gpt_neox", "AutoModelForCausalLM", {}, {MLP}),
        ("opt", "AutoModelForCausalLM", {"ffn_dim": 64}, {MLP, VALUES, KEYS}),
        ("bert", "AutoModelForMaskedLM", {}, {MLP, VALUES, KEYS}),
        (
            "t5",
            "AutoModelForSeq2SeqLM",
            {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 1, "decoder_start_token_id": 0},
            {MLP, VALUES, KEYS},
        ),
    ],
)
@torch.no_grad()
def test_any_order_or_basis_of_a_known_axis_keeps_the_outputs(kind, head, options, wanted):
    model, (call,) = tiny(kind, head, **options), token_calls(1, 2, 8)
    axes = [*_architectures.inner_axes(model), *filter(None, [_architectures.residual_axis(model)])]
    assert {axis.kind for axis in axes} == wanted

    def shuffled(axis):
        starts = torch.arange(0, axis.size, axis.segment)[:, None]
        return (starts + torch.rand(len(starts), axis.segment).argsort()).flatten()

    before = copy.deepcopy(model)
    with Permutation({axis: shuffled(axis) for axis in axes}).tried():
        assert not all(map(torch.equal, model.parameters(), before.parameters()))
        torch.testing.assert_close(
            model(**call).logits, before(**call).logits, rtol=1e-4, atol=1e-4
        )
    assert_same_state(model, before)

    heads = [axis for axis in axes if axis.kind in (KEYS, VALUES)]
    shapes = {axis: (axis.size // axis.segment, axis.segment, axis.segment) for axis in heads}
    with in_bases(
        {axis: torch.eye(own[1]) + torch.randn(own) / 10 for axis, own in shapes.items()}
    ):
        torch.testing.assert_close(
            model(**call).logits, before(**call).logits, rtol=1e-4, atol=1e-4
        )
    assert_same_state(model, before)


def test_a_new_basis_finds_that_a_head_has_a_low_rank():
    model, calls = tiny("gpt2", n_layer=1), token_calls()
    fused = model.transformer.h[0].attn.c_attn
    # Each head of the queries, keys and values has the rank 4, spread over its 16 channels.
    fused.weight.data = (
        (torch.randn(6, 32, 4) @ torch.randn(6, 4, 16) / 12).transpose(0, 1).flatten(1)
    )
    fused.bias.data.zero_()
    errors = [
        pruned(model, 4, 0.4, calibration=calls, include="*.attn", permute=own)[
            1
        ].quality.output_error
        for own in (True, False)
    ]
    assert errors[0] < 0.3 * errors[1]


def test_permuting_lowers_the_error():
    model, (*calls, x) = residual_stack(), vector_calls()
    with_it, report = pruned(model, 8, 0.5, calibration=calls)
    without, _ = pruned(model, 8, 0.5, calibration=calls, permute=False)
    assert f"Permuted: {MLP}." in report.notes
    assert error(with_it, model, x) < 0.8 * error(without, model, x)


def test_an_mlp_that_only_looks_like_one_is_left_alone():
    class Mixing(Residual):
        def forward(self, x):
            return self.fc2(self.fc1(x).cumsum(-1))

    model, (*calls, x) = uneven(Mixing()), vector_calls()
    got, report = pruned(model, 8, 0.9, calibration=calls)
    assert f"Not permuted, since the outputs would change: {MLP}." in report.notes
    assert error(got, model, x) == pytest.approx(report.quality.output_error, rel=0.3)


def test_an_excluded_layer_keeps_its_weights_and_the_report_says_why_nothing_moved():
    model = uneven(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)))
    got, report = pruned(model, 8, 0.5, calibration=vector_calls(), exclude="2")
    assert_same_state(got[2], model[2])
    assert "Not permuted: no known MLP" in str(report.notes)


@torch.no_grad()
def test_hidden_states_keep_their_order_unless_the_caller_gives_that_up():
    model, calls = tiny("gpt2"), token_calls()

    def states(model):
        return torch.stack(model(**calls[0], output_hidden_states=True).hidden_states)

    wanted = states(model)
    got, _ = pruned(model, 8, 0.95, calibration=calls)
    assert (states(got) - wanted).norm() < 0.2 * wanted.norm()
    got, report = pruned(model, 8, 0.95, calibration=calls, permute="residual")
    order = got.config.maskforge_residual_order
    assert order != sorted(order) and "maskforge_residual_order" in str(report.notes)
    assert (states(got) - wanted[..., order]).norm() < 0.2 * wanted.norm()
    assert got(**calls[-1]).loss == pytest.approx(report.quality.loss_after, rel=1e-5)
