"""Trains block-sparse convolutions by flow matching to turn noise into pictures of one bar."""

import torch
from torch import Tensor, nn

import maskforge
from maskforge.torch import BlockSparseConv2d

SIDE, WIDTH, BLOCK, BATCH, STEPS = 6, 48, 16, 32, 300


class Denoiser(nn.Module):
    """Guesses the picture from its blend with noise at a time from 0, all noise, to 1."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(2, WIDTH, 3, padding=1)
        shape = WIDTH, 3 * 3 * WIDTH
        self.layers = nn.ModuleList(
            BlockSparseConv2d(
                maskforge.patterns.uniform(shape, BLOCK, 0.5, seed=seed), 3, 1, "same", dilation
            )
            for seed, dilation in enumerate((1, 2, 2, 1))
        )
        self.last = nn.Conv2d(WIDTH, 1, 1)

    def forward(self, blend: Tensor, time: Tensor) -> Tensor:
        inputs = torch.cat([blend * time, time.expand_as(blend)], 1)
        state = self.first(inputs).contiguous(memory_format=torch.channels_last)
        for layer in self.layers:
            state = state + layer(nn.functional.silu(state))
        guess: Tensor = self.last(nn.functional.silu(state))
        return guess


torch.manual_seed(0)
maskforge.configure(batches=[BATCH * SIDE * SIDE])  # output pixels
device = "cuda" if torch.cuda.is_available() else "cpu"
rows = torch.eye(SIDE, device=device)[:, None, :, None].expand(-1, 1, SIDE, SIDE)
pictures = 2 * torch.cat([rows, rows.mT]) - 1
model = Denoiser().to(device)
print(model.layers[0])

optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS)
for _ in range(STEPS):
    wanted = pictures[torch.randint(len(pictures), (BATCH,))]
    time = torch.rand(BATCH, 1, 1, 1, device=device)
    optimizer.zero_grad()
    (model(torch.randn_like(wanted).lerp(wanted, time), time) - wanted).square().mean().backward()
    optimizer.step()
    schedule.step()

with torch.no_grad():
    samples = torch.randn(128, 1, SIDE, SIDE, device=device)
    for left in range(20, 0, -1):
        time = torch.full((len(samples), 1, 1, 1), 1 - left / 20, device=device)
        samples += (model(samples, time) - samples) / left
matches = ((samples > 0)[:, None] == (pictures > 0)).flatten(2).all(2)
share, kinds = matches.any(1).float().mean().item(), int(matches.any(0).sum())
for line in samples[:8, 0].transpose(0, 1).tolist():
    print("  ".join("".join("#" if value > 0 else "." for value in own) for own in line))
print(
    f"{share:.0%} of the samples show exactly one bar, and {kinds} of {len(pictures)} bars occur."
)
