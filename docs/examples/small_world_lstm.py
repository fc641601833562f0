"""Trains an LSTM whose state is wired as a small-world graph to recall an earlier symbol."""

import torch
from torch import Tensor, nn

import maskforge
from maskforge.torch import BlockSparseLinear

SYMBOLS, WIDTH, BLOCK, LENGTH, DELAY, BATCH = 8, 256, 16, 10, 3, 32


class SmallWorldLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        graph = maskforge.patterns.watts_strogatz((WIDTH, WIDTH), BLOCK, links=1, rewire=0.3)
        # The four gates have the same wiring, and are computed in one product.
        wiring = maskforge.Mask.from_grid(torch.tensor(graph.to_grid()).repeat(4, 1), BLOCK)
        self.embedding = nn.Embedding(SYMBOLS, 4 * WIDTH)
        self.recurrent = BlockSparseLinear(wiring)
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, symbols: Tensor) -> Tensor:
        state = cell = torch.zeros(len(symbols), WIDTH, device=symbols.device)
        states = []
        for embedded in self.embedding(symbols).unbind(1):
            take, keep, show, news = (embedded + self.recurrent(state)).chunk(4, dim=1)
            cell = keep.sigmoid() * cell + take.sigmoid() * news.tanh()
            state = show.sigmoid() * cell.tanh()
            states.append(state)
        logits: Tensor = self.head(torch.stack(states, 1))
        return logits


def guesses_and_answers(model: nn.Module, batch: int) -> tuple[Tensor, Tensor]:
    symbols = torch.randint(SYMBOLS, (batch, LENGTH), device=device)
    return model(symbols)[:, DELAY:].flatten(0, 1), symbols[:, :-DELAY].flatten()


torch.manual_seed(0)
maskforge.configure(batches=[BATCH])
device = "cuda" if torch.cuda.is_available() else "cpu"
model = SmallWorldLSTM().to(device)
print(model.recurrent)

optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(200):
    optimizer.zero_grad()
    nn.functional.cross_entropy(*guesses_and_answers(model, BATCH)).backward()
    optimizer.step()

with torch.no_grad():
    guesses, answers = guesses_and_answers(model, 256)
accuracy = (guesses.argmax(1) == answers).float().mean().item()
print(f"It recalls {accuracy:.1%} of the symbols from {DELAY} steps before.")
