"""Running a user's model without leaving it in another mode."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Without gradients. Afterwards each module has the mode that it had."""
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.callback(torch.clear_autocast_cache)  # its casts were made without a gradient
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        yield
