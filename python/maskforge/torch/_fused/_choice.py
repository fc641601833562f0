"""The choice of the next token, on the device and with no word from the host."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

_REPETITION = "RepetitionPenaltyLogitsProcessor"
_LENGTHS = ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor")
# These look at neither the tokens so far nor the order of the scores.
_WARPERS = ("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper")
_RUN = 256  # scores, at most, in the first stage of a search for the best
_SPARE_CANDIDATES = 64  # for scores that tie with the k-th


def _stock_name(instance: Any) -> str:
    kind = type(instance)
    return kind.__name__ if kind.__module__.startswith("transformers.") else ""


def _argmax(scores: Tensor, out: Tensor) -> None:
    """In two stages, since PyTorch gives a row to one CTA. The first of equal scores wins."""
    run = math.gcd(scores.shape[1], _RUN)
    best, places = scores.unflatten(1, (-1, run)).max(2)
    runs = best.argmax(1, keepdim=True)
    torch.add(places.gather(1, runs), runs, alpha=run, out=out[:, None])


@dataclasses.dataclass(frozen=True)
class Rules:
    """What transformers' processors and criteria ask for. Equal rules can share a CUDA graph.

    Attributes:
        barred: Tokens that may not come while a sequence is shorter than `min_length`.
        ignored: The first tokens of each prompt, which the penalty does not see.
        stops: Tokens after which a sequence gets only `pad`.
    """

    samples: bool
    stops: tuple[int, ...]
    pad: int | None
    penalty: float = 1
    barred: tuple[int, ...] = ()
    settings: str = ""  # of the warpers
    warpers: tuple[Any, ...] = dataclasses.field(default=(), compare=False)
    ignored: Tensor | int | None = dataclasses.field(default=None, compare=False)
    min_length: int = dataclasses.field(default=0, compare=False)

    def with_processors(self, processors: list[Any]) -> "Rules | None":
        """None if there is one that it cannot follow."""
        rules = self
        for each in processors:
            name, changes = _stock_name(each), dict[str, Any]()
            if name in _WARPERS and getattr(each, "filter_value", -torch.inf) == -torch.inf:
                changes = {
                    "warpers": (*rules.warpers, each),
                    "settings": f"{rules.settings}{name}{vars(each)}",
                }
            elif rules.warpers:
                return None
            elif name == _REPETITION and rules.penalty == 1:
                changes = {"penalty": each.penalty, "ignored": each.prompt_ignore_length}
            elif name in _LENGTHS and rules.barred in (
                (),
                barred := tuple(each.eos_token_id.flatten().tolist()),
            ):
                length = getattr(each, "min_length", None)
                if length is None:
                    length = each.prompt_length_to_skip + each.min_new_tokens
                changes = {"barred": barred, "min_length": max(length, rules.min_length)}
            else:
                return None
            rules = dataclasses.replace(rules, **changes)
        return rules

    def candidates(self) -> int | None:
        """How many of the best scores are enough, if top-k comes before all that sums over them."""
        first = next((each for each in self.warpers if _stock_name(each) != _WARPERS[0]), None)
        return 2 * first.top_k + _SPARE_CANDIDATES if first and hasattr(first, "top_k") else None


class Chooser:
    """Its tensors keep their addresses, so that a CUDA graph can use them.

    Attributes:
        tokens: The last that were chosen.
        is_spoilt: Whether a sequence was sampled from scores that are no numbers.
    """

    def __init__(self, rules: Rules, logits: Tensor) -> None:
        sequences, vocabulary = logits.shape
        self.rules, device = rules, logits.device
        self.tokens = torch.zeros(sequences, dtype=torch.int64, device=device)
        self._has_stopped = torch.zeros(sequences, dtype=torch.bool, device=device)
        self.is_spoilt = torch.zeros_like(self._has_stopped)
        self._stops = torch.tensor(rules.stops, dtype=torch.int64, device=device)
        barred = sorted({token for token in rules.barred if token < vocabulary})
        self._barred = torch.tensor(barred, dtype=torch.int64, device=device)
        self._bar = logits.new_zeros((sequences, len(barred)))
        self._seen = torch.zeros(
            (sequences, vocabulary + 1 if rules.penalty != 1 else 0),
            dtype=torch.bool,
            device=device,
        )

    def start(self, prompt: Tensor) -> None:
        self._has_stopped.zero_()
        self.is_spoilt.zero_()
        self._bar.fill_(-torch.inf if prompt.shape[1] < self.rules.min_length else 0)
        if self.rules.penalty != 1:
            # The last column takes what has no score, or is ignored.
            tokens, spare = prompt.to(self.tokens), self._seen.shape[1] - 1
            ignored = torch.as_tensor(0 if self.rules.ignored is None else self.rules.ignored)
            places = torch.arange(tokens.shape[1], device=tokens.device)
            counts = (places >= ignored.to(places).view(-1, 1)) & (tokens < spare)
            self._seen.zero_().scatter_(1, torch.where(counts, tokens, spare), True)

    def lift_bar(self) -> None:
        self._bar.zero_()

    def choose(self, logits: Tensor) -> None:
        """It may overwrite them."""
        rules, scores = self.rules, logits
        if len(self._barred):
            scores.index_add_(1, self._barred, self._bar)
        if rules.penalty != 1:
            scores = scores.float()
            lowered = torch.where(scores < 0, scores * rules.penalty, scores / rules.penalty)
            scores = torch.where(self._seen[:, :-1], lowered, scores)
        if rules.samples:
            self.tokens.copy_(self._sample(scores))
        else:
            _argmax(scores, self.tokens)
        if rules.stops and rules.pad is not None and len(self.tokens) > 1:
            self.tokens.masked_fill_(self._has_stopped, rules.pad)
            self._has_stopped |= (self.tokens[:, None] == self._stops).any(1)
        if rules.penalty != 1:
            self._seen.scatter_(1, self.tokens[:, None], True)

    def _sample(self, scores: Tensor) -> Tensor:
        count, tokens = self.rules.candidates(), None
        if count is not None and count < scores.shape[1]:
            scores, tokens = scores.topk(count, sorted=False)
        scores = scores.float()
        for warper in self.rules.warpers:
            scores = warper(None, scores)
        weights = scores.softmax(1)
        self.is_spoilt |= weights[:, 0].isnan()
        chosen = (weights / torch.empty_like(weights).exponential_()).argmax(1, keepdim=True)
        return (chosen if tokens is None else tokens.gather(1, chosen))[:, 0]
