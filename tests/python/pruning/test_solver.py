import pytest
import torch
from pruning_support import vector_calls

from maskforge.torch._calibration import _solver
from maskforge.torch._calibration._pattern import Pattern, is_two_of_four, spread, top_of_four
from maskforge.torch._calibration._products import fast_products


@pytest.mark.parametrize("by_cholesky", [True, False])
@pytest.mark.parametrize(
    "pattern",
    [
        Pattern((8, 8), 0.5),
        Pattern((1, 1), 0.3),
        Pattern((3, 10), 0.6),
        Pattern((16, 1), 0.1),
        Pattern((8, 8), 0),
        Pattern((8, 8), 1),
        Pattern((8, 8), 1, True),
        Pattern((4, 8), 0.5, True),
    ],
    ids=str,
)
def test_each_row_is_the_least_squares_solution_for_its_mask(pattern, by_cholesky, monkeypatch):
    if not by_cholesky:
        monkeypatch.setattr(_solver, "_prefers_cholesky", lambda *_: False)
    x, weight = vector_calls(1, 500, 38)[0], torch.randn(21, 38)
    moments = x.T @ x / len(x)
    hessian = _solver.Hessian(moments.clone(), x.var(0))
    got, grid = _solver.solve(hessian, weight, weight @ moments, torch.rand(21) + 0.1, pattern)

    assert grid.sum() == round(pattern.density * grid.numel())
    stored = spread(grid, pattern.block, weight.shape)
    assert not got[~stored].any()
    assert is_two_of_four(got) if pattern.two_of_four else got[stored].all()
    damped = (moments + hessian.damping.diag()).double()
    for row, dense in zip(got.double(), weight.double(), strict=True):
        kept = row != 0
        wanted = torch.linalg.solve(damped[kept][:, kept], (damped @ dense)[kept])
        assert (row[kept] - wanted).norm() <= 2e-3 * wanted.norm()


def test_the_mask_beats_one_that_ignores_the_correlation_of_inputs():
    x, weight = vector_calls(1, 500, 64)[0], torch.randn(64, 64)
    moments, pattern = x.T @ x / len(x), Pattern((4, 4), 0.4)
    hessian = _solver.Hessian(moments.clone(), x.var(0))
    got, _ = _solver.solve(hessian, weight, weight @ moments, torch.ones(64), pattern)
    _, kept = pattern.select(weight.square() * moments.diagonal())
    scaled = weight * hessian.scale @ hessian.matrix
    other = _solver._refit_by_cholesky(hessian.matrix, scaled, kept, 4) / hessian.scale
    assert (x @ (got - weight).T).norm() < 0.9 * (x @ (other - weight).T).norm()


def test_two_of_four_keeps_the_largest_and_the_earlier_among_equals():
    scores = torch.tensor([[1.0, 4, 2, 3, 5, 5, 5, 5, 1, 3, 2]])
    assert top_of_four(scores).int().tolist() == [[0, 1, 0, 1, 1, 1, 0, 0, 0, 1, 1]]


def test_fast_products_give_pytorchs_values_and_gradients():
    x, bias = torch.randn(2, 70, 130, requires_grad=True), torch.randn(130, requires_grad=True)
    weight = torch.randn(130, 130) / 11

    def results():
        y = torch.nn.functional.linear(x, weight, bias).relu_()
        y = torch.addmm(bias, y.flatten(0, 1), weight)
        return y, *torch.autograd.grad(y.square().mean(), (x, bias))

    with fast_products(x.device):
        got = results()
    assert "FrozenLinear" in got[0].grad_fn.name()
    torch.testing.assert_close(got, results())
