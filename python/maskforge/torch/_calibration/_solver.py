"""The sparse matrix whose outputs are nearest to a target, under the inputs' second moments.

It minimises the sum over rows of `importance * (w H w - 2 w b)`, where H is the damped Hessian of
the squared error. ADMM chooses the mask, with one matrix product in each iteration whatever the
block, and the values that stay are then solved for exactly.
"""

import torch
from torch import Tensor

from ..._errors import Error
from ._pattern import Pattern
from ._products import product

_ITERATIONS, _RAMP = 20, 18  # the density reaches its goal after the ramp
_PENALTY = 1.5  # ADMM's rho, for a Hessian with a unit diagonal
_DAMPING = 0.05
_FACTOR_VALUES = 2**26  # in one batch of Cholesky factors
_GATHER_COST = 100  # of one value of a block row's Hessian, in FLOP
_CG_USUAL, _CG_MAX, _CG_CHECK_EVERY, _CG_TOLERANCE = 50, 400, 8, 1e-3


class Hessian:
    """Of layers that share an input, scaled to a unit diagonal.

    Args:
        moments: The inputs' second moments. They are overwritten.
        dense_variance: Of each input in the dense model. It keeps weights bounded where pruning
            has left an input nearly constant.
    """

    def __init__(self, moments: Tensor, dense_variance: Tensor) -> None:
        floor = 0.1 * dense_variance + 0.01 * dense_variance.median() + 1e-12
        self.damping = _DAMPING * (moments.diagonal().clamp(min=0) + floor)
        moments.diagonal().add_(self.damping)
        self.scale = moments.diagonal().sqrt()
        self.matrix = moments.div_(self.scale).div_(self.scale[:, None])
        shifted = self.matrix.clone()
        shifted.diagonal().add_(_PENALTY)
        self.shifted_inverse = torch.cholesky_inverse(torch.linalg.cholesky(shifted)).contiguous()


def _choose(
    hessian: Hessian, start: Tensor, rhs: Tensor, importance: Tensor, pattern: Pattern
) -> tuple[Tensor, Tensor, Tensor]:
    """The grid of blocks, the mask of values, and ADMM's last sparse iterate."""
    sparse, dual = start, torch.zeros_like(start)
    for done in range(1, _ITERATIONS + 1):
        pulled = torch.add(rhs, sparse - dual, alpha=_PENALTY)
        free = product(pulled, hessian.shifted_inverse).add_(dual)
        grid, kept = pattern.select(free.square().mul_(importance[:, None]), done / _RAMP)
        sparse = free * kept
        dual = free.sub_(sparse)
    return grid, kept, sparse


def _refit_by_cholesky(matrix: Tensor, rhs: Tensor, kept: Tensor, height: int) -> Tensor:
    """One factorisation for each block row, in batches of rows that keep about as many inputs."""
    rows, width = rhs.shape
    columns = kept[::height]
    rhs = torch.nn.functional.pad(rhs, (0, 0, 0, -rows % height)).view(-1, height, width)
    result = torch.zeros_like(rhs)
    counts, order = columns.sum(1).sort(descending=True)
    sizes, first = counts.tolist(), 0
    failures = counts.new_zeros(())
    while first < len(sizes) and (size := sizes[first]):
        room = max(_FACTOR_VALUES // size**2 // (16 if rhs.is_cpu else 1), 1)
        count = sum(8 * each >= 7 * size for each in sizes[first : first + room])
        own, first = order[first : first + count], first + count
        is_kept, index = columns[own].to(torch.uint8).sort(dim=1, descending=True, stable=True)
        is_kept, index = is_kept[:, :size].to(rhs.dtype), index[:, :size]
        # A shorter row is padded with the identity.
        system = matrix[index[:, :, None], index[:, None]]
        system.mul_(is_kept[:, None]).mul_(is_kept[:, :, None]).diagonal(0, 1, 2).fill_(1)
        factor, info = torch.linalg.cholesky_ex(system)
        failures += info.count_nonzero()
        places = index[:, None].expand(-1, height, -1)
        values = (rhs[own].gather(2, places) * is_kept[:, None]).mT
        values = torch.linalg.solve_triangular(factor, values, upper=False)
        values = torch.linalg.solve_triangular(factor.mT, values, upper=True)
        result[own] = result[own].scatter_(2, places, values.mT)
    if failures:
        raise Error(
            "the inputs' moments are not positive definite; if float32 products are rounded, "
            "call torch.set_float32_matmul_precision('highest')"
        )
    return result.view(-1, width)[:rows]


def _refit_by_conjugate_gradients(
    matrix: Tensor, rhs: Tensor, kept: Tensor, start: Tensor
) -> Tensor:
    """All rows at once, each with its own step sizes."""

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(1, keepdim=True)

    result, inside = start.clone(), kept.to(rhs.dtype)
    residual = (rhs - product(result, matrix)).mul_(inside)
    direction, energy = residual.clone(), dot(residual, residual)
    goal, tiny = _CG_TOLERANCE**2 * energy.sum(), torch.finfo(rhs.dtype).tiny
    for done in range(_CG_MAX):
        if done % _CG_CHECK_EVERY == 0 and energy.sum() <= goal:
            break
        image = product(direction, matrix).mul_(inside)
        step = energy / dot(direction, image).clamp(min=tiny)
        result.addcmul_(direction, step)
        residual.addcmul_(image, step, value=-1)
        previous, energy = energy, dot(residual, residual)
        direction.mul_(energy / previous.clamp(min=tiny)).add_(residual)
    return result


def _prefers_cholesky(kept: Tensor, pattern: Pattern) -> bool:
    if pattern.two_of_four:
        return False  # each row has inputs of its own
    sizes = kept[:: pattern.block[0]].sum(1).float()
    direct = (sizes**3 / 3 + _GATHER_COST * sizes**2).sum()
    return bool(direct < 4.0 * _CG_USUAL * kept.numel() * kept.shape[1])


def solve(
    hessian: Hessian, weight: Tensor, cross: Tensor, importance: Tensor, pattern: Pattern
) -> tuple[Tensor, Tensor]:
    """The pruned weight, and the grid of its blocks.

    Args:
        weight: The dense one, towards which damping pulls.
        cross: The mean of target times input, of the weight's shape.
        importance: Of each output's squared error.
    """
    rhs = torch.addcmul(cross, weight, hessian.damping).div_(hessian.scale)
    grid, kept, sparse = _choose(hessian, weight * hessian.scale, rhs, importance, pattern)
    if _prefers_cholesky(kept, pattern):
        sparse = _refit_by_cholesky(hessian.matrix, rhs, kept, pattern.block[0])
    else:
        sparse = _refit_by_conjugate_gradients(hessian.matrix, rhs, kept, sparse)
    return sparse / hessian.scale, grid
