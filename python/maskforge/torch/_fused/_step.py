"""One token for each sequence, from the last ones: on a GPU, one CUDA graph."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from ._cache import KeyValueCache
from ._choice import Chooser
from ._parts import Parts
from ._product import Rotation, epsilon_of


def logits_of(model: Any, x: Tensor) -> Tensor:
    """From the last block's outputs."""
    norm = model.model.norm
    logits: Tensor = model.lm_head(rms_norm(x, x.shape[1:], norm.weight, epsilon_of(norm)))
    return logits


class Step:
    """Five launches for each layer, each chained to the one before."""

    def __init__(
        self, model: Any, layers: Sequence[Parts], chooser: Chooser, capacity: int
    ) -> None:
        self._model, self.chooser = model, chooser
        self.cache = KeyValueCache(layers, len(chooser.tokens), capacity)
        # RoPE's cosines and sines, by the length of a sequence with its newest token.
        self._angles = self.cache.values.new_empty((2, capacity + 1, layers[0].head_size))
        self._graph: torch.cuda.CUDAGraph | None = None

    def start(self) -> None:
        """Takes the model's present angles."""
        positions = torch.arange(self.cache.capacity, device=self._angles.device)
        self._angles[:, 1:] = torch.cat(self._model.model.rotary_emb(self._angles, positions[None]))

    def logits(self) -> Tensor:
        base, cache = self._model.model, self.cache
        x: Tensor = base.embed_tokens(self.chooser.tokens)
        cos, sin = self._angles.index_select(1, cache.lengths)
        begun = None
        for index, (parts, following) in enumerate(zip_longest(cache.layers, cache.layers[1:])):
            rotation = Rotation(cos, sin, cache.slots, cache.rows[index])
            # Attention reads the lengths early, so the chain begins after they were written.
            qkv = parts.qkv(x, rotation=rotation, chained=index > 0, deferred=begun)
            x, begun = parts.after_attention(x, cache.attend(index, qkv), following)
        return logits_of(self._model, x)

    def compute(self) -> None:
        self.chooser.choose(self.logits())
        self.cache.advance()

    def __call__(self) -> None:
        """The first runs eagerly, which requests the kernels, and is then captured."""
        if self._graph is not None:
            self._graph.replay()
            return
        self.compute()
        if self._angles.is_cuda:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self.compute()
                finally:
                    graph.capture_end()
            self._graph = graph
