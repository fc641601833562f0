"""Trains a mixture of block-sparse experts on tokens whose kinds each have their own rule."""

import torch
from torch import Tensor

import maskforge.torch as mft
from maskforge import Mask, patterns

HIDDEN, INNER, EXPERTS, KINDS, BATCH, STEPS = 32, 64, 8, 4, 256, 300

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
centres = torch.randn(KINDS, HIDDEN, device=device)
rules = torch.randn(KINDS, HIDDEN, device=device)


def batch() -> tuple[Tensor, Tensor]:
    kind = torch.randint(KINDS, (BATCH,), device=device)
    noise = 0.5 * torch.randn(BATCH, HIDDEN, device=device)
    return centres[kind] + noise, noise * rules[kind]


def masks(shape: tuple[int, int], seed: int) -> list[Mask]:
    return [patterns.equal_rows(shape, 8, 0.5, seed=seed + i) for i in range(EXPERTS)]


moe = mft.MoE(
    HIDDEN,
    INNER,
    EXPERTS,
    top_k=2,
    gate_masks=masks((INNER, HIDDEN), 0),
    up_masks=masks((INNER, HIDDEN), 100),
    down_masks=masks((HIDDEN, INNER), 200),
    device=device,
)
optimizer = torch.optim.Adam(moe.parameters(), lr=1e-2)
for _ in range(STEPS):
    x, target = batch()
    weights, experts = moe.route(x)
    # Keeps the experts' loads even: their shares of the tokens times their mean probabilities.
    shares = torch.nn.functional.one_hot(experts, EXPERTS).float().mean((0, 1))
    balance = EXPERTS * shares @ moe.router(x).softmax(-1).mean(0)
    loss = torch.nn.functional.mse_loss(moe(x, (weights, experts)), target) + 0.01 * balance
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with torch.no_grad():  # each expert's gate and up projection are now one kernel
    x, target = batch()
    explained = float(1 - (moe(x) - target).square().mean() / target.square().mean())
print(f"{moe}\nexplains {explained:.0%} of the targets' variance")
