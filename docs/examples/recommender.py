"""Prunes a recommender's hidden layer to 10x10 blocks while it trains, and serves it from NumPy."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import maskforge
import maskforge.torch as mft

FIELDS, CHOICES, EMBEDDING, HIDDEN, BATCH, STEPS = 20, 8, 10, 100, 256, 400


def impressions(count: int) -> tuple[Tensor, Tensor]:
    """Made-up features. A click needs the user's taste and the item's genre to agree in parity."""
    features = torch.randint(CHOICES, (count, FIELDS))
    clicked = (features[:, 0] + features[:, 7]) % 2 == 0
    return features + CHOICES * torch.arange(FIELDS), clicked.float()


torch.manual_seed(0)
maskforge.configure(batches=[BATCH])
model = nn.Sequential(
    nn.Embedding(FIELDS * CHOICES, EMBEDDING),
    nn.Flatten(),
    nn.Linear(FIELDS * EMBEDDING, HIDDEN),
    nn.ReLU(),
    nn.Linear(HIDDEN, 1),
)
# A block joins one field's embedding to ten hidden units, so pruning also selects fields.
mft.sparsify(model, block=10, density=1.0)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
pruning = mft.GradualPruning(model, optimizer, density=0.1, begin=150, end=350, every=20)
for step in range(STEPS):
    features, clicks = impressions(BATCH)
    with pruning.step(step):
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(features)[:, 0], clicks)
        (loss + 1e-4 * mft.group_lasso(model)).backward()
        optimizer.step()

mft.freeze(model)
features, clicks = impressions(2048)
with torch.no_grad():
    accuracy = ((model(features)[:, 0] > 0) == clicks).float().mean().item()
    embedded, hidden = model[:2](features).numpy(), model[:4](features).numpy()
print(model[2])
print(f"It predicts {accuracy:.1%} of the clicks.")

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "model.safetensors")
    mft.save(model, file)
    layer = maskforge.matrix(f"{file}:2.weight")
bias = model.get_parameter("2.bias").detach().numpy()
np.testing.assert_allclose(layer.linear(embedded, bias, activation="relu"), hidden, atol=1e-4)
fields = np.unique(layer.mask.columns).tolist()
print(f"From NumPy, the saved layer gives the same. It reads the fields {fields}.")
