"""The processors for Wan and HunyuanVideo, against their own with SDPA."""

import copy

import pytest
import torch

import maskforge.torch as mft
from maskforge import InputError, patterns
from support import elements

diffusers = pytest.importorskip("diffusers", "0.36")
from maskforge.diffusers import Radial, SlidingTile, set_attention, unset_attention  # noqa: E402

VIDEO, TILE, WINDOW, TEXT = (5, 6, 9), (1, 4, 4), (3, 4, 4), 7
TOKENS = 5 * 6 * 9
COMMON = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4}
each_model = pytest.mark.parametrize("kind", ["wan", "hunyuan"])


def new_model(kind):
    if kind == "wan":
        return diffusers.WanTransformer3DModel(
            **COMMON, text_dim=8, freq_dim=8, ffn_dim=16, num_layers=2, rope_max_seq_len=16
        ).eval()
    return diffusers.HunyuanVideoTransformer3DModel(
        **COMMON, num_layers=1, num_single_layers=1, num_refiner_layers=1, guidance_embeds=False,
        text_embed_dim=8, pooled_projection_dim=8, rope_axes_dim=(4, 6, 6),
    ).eval()  # fmt: skip


def run(model, time=500, video=VIDEO):
    torch.manual_seed(1)
    latents = torch.randn(2, 4, video[0], 2 * video[1], 2 * video[2])
    given = {"timestep": torch.tensor([time] * 2), "encoder_hidden_states": torch.randn(2, TEXT, 8)}
    if isinstance(model, diffusers.HunyuanVideoTransformer3DModel):
        given["encoder_attention_mask"] = torch.arange(TEXT) < torch.tensor([[TEXT], [3]])
        given["pooled_projections"] = torch.randn(2, 8)
    return model(latents, **given).sample


def layers_of(model):
    if hasattr(model, "blocks"):
        return [block.attn1 for block in model.blocks]
    return [block.attn for block in (*model.transformer_blocks, *model.single_transformer_blocks)]


def under(model, seen, first=0):
    """A copy whose own processors get a mask of tokens."""

    def hook(layer, arguments, options):
        if len(arguments) > 2:
            return (*arguments[:2], seen[None, None], *arguments[3:]), options
        return arguments, options | {"attention_mask": seen & options["attention_mask"]}

    for layer in layers_of(model := copy.deepcopy(model))[first:]:
        layer.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@each_model
@torch.no_grad()
def test_a_full_mask_matches_sdpa(kind):
    wanted = run(model := new_model(kind))
    for choice in (None, SlidingTile(16, (8, 8, 12)), mft.BlockSelector(16, density=1)):
        set_attention(model, choice)
        got = run(model)
        assert_close(got, wanted)
        assert not torch.equal(got, wanted)
    unset_attention(model)
    assert torch.equal(run(model), wanted) and not model._forward_pre_hooks


@each_model
@pytest.mark.parametrize("choice", [SlidingTile(16, WINDOW), Radial(16, 8)])
@torch.no_grad()
def test_patterns_match_sdpa_under_their_masks(kind, choice):
    model, shape = new_model(kind), (TOKENS + TEXT * (kind == "hunyuan"),) * 2
    if isinstance(choice, Radial):
        seen = elements(patterns.radial(shape, 16, VIDEO, 8))
    else:
        places = torch.arange(shape[0])
        places[:TOKENS] = torch.from_numpy(patterns.tile_order(VIDEO, TILE)).argsort()
        seen = elements(patterns.sliding_tile(shape, 16, VIDEO, TILE, WINDOW))[places][:, places]
    for first in (0, 1):
        set_attention(ours := copy.deepcopy(model), choice, tile=TILE, dense_layers=first)
        assert_close(run(copy.deepcopy(ours)), wanted := run(under(model, seen, first)))
        assert (wanted - run(model)).abs().max() > 1e-3


@each_model
@torch.no_grad()
def test_each_videos_first_steps_stay_dense(kind):
    set_attention(ours := new_model(kind), mft.BlockSelector(16, count=2), dense_steps=2)
    unset_attention(theirs := copy.deepcopy(ours))
    times = (900, 900, 800, 800, 700, 700, 900, 800, 700)
    is_dense = [torch.equal(run(ours, time), run(theirs, time)) for time in times]
    assert is_dense == [time > 700 for time in times]


@torch.no_grad()
def test_a_direct_forward_never_takes_the_last_calls_video():
    set_attention(model := new_model("wan"), Radial(16, 8))
    run(model)
    with pytest.raises(InputError, match="its `forward`"):
        run(model.forward, video=(5, 9, 6))


@torch.no_grad()
def test_a_compiled_transformer_follows_each_new_choice():
    theirs = new_model("wan")
    compiled = torch.compile(copy.deepcopy(theirs), backend="eager")
    assert_close(run(compiled), dense := run(theirs))
    for choice in (Radial(16, 8), Radial(16, 2)):
        for each in (compiled, theirs):
            set_attention(each, choice)
        assert_close(run(compiled), run(theirs))
    unset_attention(compiled)
    assert_close(run(compiled), dense)


def test_checkpointed_gradients_of_two_videos():
    set_attention(model := new_model("wan"), SlidingTile(16, WINDOW), tile=TILE)
    gradients = []
    for _ in range(2):
        loss = run(model).square().mean() + run(model, video=(5, 9, 6)).square().mean()
        gradients.append(torch.autograd.grad(loss, model.blocks[0].attn1.to_k.weight)[0])
        model.enable_gradient_checkpointing()
    assert torch.equal(*gradients) and gradients[0].any()


def test_refusals():
    model = new_model("wan")
    for arguments, words in (
        ((model.blocks, None), "must be a WanTransformer3DModel"),
        ((model, patterns.causal((16, 16), 16)), "is no BlockSelector"),
        ((model, SlidingTile(16, (3, 3, 3))), "whole tiles"),
        ((model, Radial(8)), "multiples of 16"),
        ((model, Radial(16, -1)), "the width is -1"),
    ):
        with pytest.raises(InputError, match=words):
            set_attention(*arguments)
    model.blocks[1].attn1.set_processor(object())
    with pytest.raises(InputError, match="would be lost"):
        set_attention(model, None)
