"""A block that a row lists twice is refused on the CPU, and gives NaN on a GPU."""

import pytest
import torch

import maskforge
import maskforge.torch as mft
from attention_support import DEVICES, flex, paged, with_gradients

ROWS = 3
# Blocks of 16 go to attention_mma, and on Hopper the others to attention_wgmma.
BLOCKS = [16, 64, 128]


def lists_of(device, second_row, other_rows=(0,), room=0):
    rows = [other_rows, second_row, other_rows]
    indices = [[*row, *[0] * (max(room, len(second_row)) - len(row))] for row in rows]
    return [
        torch.tensor(each, dtype=torch.int32, device=device)[None, None]
        for each in ([len(row) for row in rows], indices)
    ]


def operands(device, queries, keys):
    lengths = queries, keys, keys
    return [torch.randn(1, 2, n, 64, device=device, dtype=torch.bfloat16) for n in lengths]


def results(inputs, mask):
    return with_gradients(lambda *qkv: mft.attention(*qkv, mask), inputs, inputs[0])


def assert_caught(inputs, block, good, bad, message, columns):
    """Only what the second row reaches is spoilt: its queries, and the keys of `columns`."""
    expected = results(inputs, good)
    if inputs[0].is_cpu:
        with pytest.raises(maskforge.InputError, match=message):
            results(inputs, bad)
        return
    reached = [1], [1], columns, columns
    for got, right, blocks in zip(results(inputs, bad), expected, reached, strict=True):
        tokens = torch.arange(got.shape[2])
        is_reached = torch.isin(tokens // block, torch.tensor(blocks))
        assert right.isfinite().all()
        assert got[:, :, is_reached].isnan().all()
        torch.testing.assert_close(got[:, :, ~is_reached], right[:, :, ~is_reached])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("between", [0, 70])
def test_a_repeated_block(device, block, between):
    inputs = operands(device, ROWS * block, 80 * block)
    row = [75, *range(between, 0, -1)]
    good, bad = (mft.BlockLists(*lists_of(device, [*row, last]), block) for last in (-1, 75))
    assert_caught(inputs, block, good, bad, "block row 1 lists block 75 twice", row)


@pytest.mark.parametrize("device", DEVICES)
def test_a_repeat_among_more_blocks_than_one_pass_checks(device):
    inputs = operands(device, ROWS * 64, 5000 * 16)
    row = [4999, 7, 7 + 1024, 7 + 2048, 7 + 4096, 3000]
    good, bad = (mft.BlockLists(*lists_of(device, [*row, last]), (64, 16)) for last in (-1, 4999))
    assert mft.attention(*inputs, good).isfinite().all()
    if device == "cpu":
        with pytest.raises(maskforge.InputError, match="block 4999 twice"):
            mft.attention(*inputs, bad)
    else:
        assert mft.attention(*inputs, bad)[:, :, 64:128].isnan().all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("block", [16, 128])
def test_a_block_that_is_both_partial_and_full(device, block):
    def block_mask(full):
        lists = *lists_of(device, [1, 2], room=ROWS), *lists_of(device, [full], (), ROWS)
        return flex().BlockMask.from_kv_blocks(*lists, block, lambda b, h, q, k: k % 2 == 0)

    inputs = operands(device, ROWS * block, ROWS * block)
    good, bad = block_mask(0), block_mask(2)
    expected = results(inputs, good)
    assert all(each.isfinite().all() for each in expected)
    if device == "cpu":
        with pytest.raises(maskforge.InputError, match="block 2 as both partial and full"):
            results(inputs, bad)
        return
    o, dq, dk, dv = results(inputs, bad)
    assert all(each[:, :, block : 2 * block].isnan().all() for each in (o, dq))
    assert all(each[:, :, 2 * block :].isnan().all() for each in (dk, dv))
    assert torch.equal(o[:, :, :block], expected[0][:, :, :block])


@pytest.mark.parametrize(("partial", "message"), [([1, 1], "twice"), ([1, 2], "partial and full")])
def test_a_copy_of_a_block_mask_refuses_repeats(partial, message):
    lists = *lists_of("cpu", partial, room=ROWS), *lists_of("cpu", [2], (), ROWS)
    with pytest.raises(maskforge.InputError, match=message):
        mft.AttentionMask(flex().BlockMask.from_kv_blocks(*lists, 16))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("blocks", [3, 200])
def test_a_repeated_block_in_decoding(device, blocks):
    q, k, v = (torch.cat([each, each]) for each in operands(device, 1, 200 * 16))
    indices = torch.randperm(200, device=device)[:blocks].int().repeat(2, 1, 1, 1)
    counts = torch.full((2, 1, 1), blocks, dtype=torch.int32, device=device)
    lengths = torch.full((2,), 200 * 16, dtype=torch.int32, device=device)
    arguments = q, *paged(k, v, 16), lengths, mft.BlockLists(counts, indices, 16)
    expected = mft.paged_attention(*arguments)
    indices[1, 0, 0, -1] = indices[1, 0, 0, 0]
    if device == "cpu":
        with pytest.raises(maskforge.InputError, match="twice"):
            mft.paged_attention(*arguments)
        return
    o = mft.paged_attention(*arguments)
    assert torch.equal(o[0], expected[0])
    assert o[1].isnan().all()


@pytest.mark.parametrize("device", DEVICES)
def test_blocks_without_keys_may_repeat(device):
    inputs = operands(device, ROWS * 16, 80 * 16)
    rows = [-1, 0, -1, 1, 80, 80, 1 << 30, 1 << 30], [0, 1]
    padded, plain = (mft.BlockLists(*lists_of(device, row), 16) for row in rows)
    torch.testing.assert_close(results(inputs, padded), results(inputs, plain))
