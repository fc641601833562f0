"""What experts do with the rows that their runs leave over, and with ends that are no runs."""

import pytest
import torch

import maskforge.torch as mft
from support import OTHER, RAGGED, assert_near, on_each_device


@pytest.fixture(autouse=True)
def new_memory_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def run(layer, x, dy, ends):
    x = x.detach().requires_grad_()
    y = layer(x, torch.tensor(ends, dtype=torch.int32, device=x.device))
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), dy)


@on_each_device
@pytest.mark.parametrize("ends", [(5, 21), (7, 7), (0, 0)])
def test_rows_after_the_last_run_are_zero(device, ends):
    layer = mft.GroupedLinear([RAGGED, OTHER], device=device)
    x, dy = torch.randn(40, 27, device=device), torch.randn(40, 22, device=device)
    x[ends[1] :] = dy[ends[1] :] = torch.nan
    y, dx, dw = run(layer, x, dy, ends)

    used = x[: ends[1]].double().requires_grad_()
    first, second = layer.to_dense().double()
    wanted = torch.cat([used[: ends[0]] @ first.T, used[ends[0] :] @ second.T])
    gradients = torch.autograd.grad(wanted, (used, layer.weight), dy[: ends[1]].double())
    for got, right in zip((y[: ends[1]], dx[: ends[1]], dw), (wanted, *gradients), strict=True):
        assert_near(got, right, torch.float32)
    assert not y[ends[1] :].any()
    assert not dx[ends[1] :].any()


@on_each_device
@pytest.mark.parametrize("ends", [(25, 15), (-1, 40), (20, 41), (2**31 - 1, -(2**31))])
def test_ends_that_fall_or_pass_the_batch_give_nan(device, ends):
    torch.use_deterministic_algorithms(False)
    layer = mft.GroupedLinear([RAGGED, OTHER], device=device)
    x, dy = torch.randn(40, 27, device=device), torch.randn(40, 22, device=device)
    for result in run(layer, x, dy, ends):
        assert result.isnan().all()
