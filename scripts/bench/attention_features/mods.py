"""The suite `mods`: causal attention forward, with mods and at other head sizes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import maskforge
import maskforge.torch as mft
from attention import _attempt
from attention_cases import CHECKED_HEADS, DEVICE, HEADS, LENGTH, REFERENCE_ROWS, TOLERANCE
from floor import floor_us
from ours import Maskforge
from problem import Replay, check_close, rested_us

BLOCK, DOCUMENTS, PREFIX, SOFTCAP = 128, 8, 4000, 50.0
# The tile, stages and warps of FlexAttention, after its defaults.
FLEX_SETTINGS = (None, (128, 128, 2, 8), (128, 64, 3, 8))

Run = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    id: str
    head_size: int = 128


def cases() -> list[Case]:
    mods = map(Case, ("documents", "prefix", "alibi", "softcap"))
    return [*mods, Case("head96", 96), Case("head256", 256)]


class Contest:
    def __init__(self, case: Case, seed: int) -> None:
        self.case = case
        shape = 3, 1, HEADS, LENGTH, case.head_size
        self.q, self.k, self.v = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)
        order = torch.randperm(LENGTH - 1, generator=torch.Generator().manual_seed(seed))
        cuts = [0, *sorted((order[: DOCUMENTS - 1] + 1).tolist()), LENGTH]
        self.offsets = torch.tensor(cuts, dtype=torch.int32, device=DEVICE)
        documents = torch.repeat_interleave(self.offsets.diff())
        slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1, device=DEVICE) / HEADS)
        self.mask_mod: Any = {
            "documents": lambda b, h, q, k: (q >= k) & (documents[q] == documents[k]),
            "prefix": lambda b, h, q, k: (q >= k) | (k < PREFIX),
        }.get(case.id, lambda b, h, q, k: q >= k)
        self.score_mod: Any = {
            "alibi": lambda score, b, h, q, k: score + slopes[h] * (k - q),
            "softcap": lambda score, b, h, q, k: SOFTCAP * torch.tanh(score / SOFTCAP),
        }.get(case.id)
        self.block_mask = create_block_mask(
            self.mask_mod, None, None, LENGTH, LENGTH, DEVICE, BLOCK
        )

    def _expected(self, head: int) -> Tensor:
        q, k, v = (each[0, head].double() for each in (self.q, self.k, self.v))
        keys, outputs = torch.arange(LENGTH, device=DEVICE), []
        for rows in keys.split(REFERENCE_ROWS):
            scores, place = q[rows] @ k.T * q.shape[1] ** -0.5, (0, head, rows[:, None], keys)
            scores = scores if self.score_mod is None else self.score_mod(scores, *place)
            outputs.append(scores.where(self.mask_mod(*place), -torch.inf).softmax(1) @ v)
        return torch.cat(outputs)

    def time_us(self, run: Run) -> float:
        """The operands are several times as large as L2."""
        kept = [run()]
        for head in CHECKED_HEADS:
            check_close(kept[0][0, head], self._expected(head), TOLERANCE)
        return rested_us(Replay(lambda _: kept.append(run()), 1, 3))

    def ours(self) -> Any:
        attend = partial(mft.attention, self.q, self.k, self.v)
        if self.case.id in ("documents", "prefix"):
            return attend(self.block_mask)
        if self.case.id == "softcap":
            return attend(is_causal=True, softcap=SOFTCAP)
        return attend(is_causal=True, score_mod=self.score_mod)

    def flex_us(self, setting: tuple[int, ...] | None) -> float:
        names = "BLOCK_M", "BLOCK_N", "num_stages", "num_warps"
        options: Any = None if setting is None else dict(zip(names, setting, strict=True))
        torch.compiler.reset()
        compiled = torch.compile(flex_attention, dynamic=False)
        operands = self.q, self.k, self.v, self.score_mod, self.block_mask
        return self.time_us(lambda: compiled(*operands, kernel_options=options))

    def fa4_us(self) -> float | None:
        """Only where it needs no mod in its own language. Documents are varlen sequences."""
        from flash_attn import cute

        if self.case.id in ("prefix", "alibi"):
            return None
        q, k, v = (each.transpose(1, 2) for each in (self.q, self.k, self.v))
        softcap = SOFTCAP if self.case.id == "softcap" else 0.0
        attend = partial(cute.flash_attn_func, q, k, v, causal=True, softcap=softcap)
        if self.case.id == "documents":
            offsets = {"cu_seqlens_q": self.offsets, "cu_seqlens_k": self.offsets}
            attend = partial(cute.flash_attn_varlen_func, q[0], k[0], v[0], causal=True, **offsets)
        return self.time_us(lambda: attend()[0].view(q.shape).transpose(1, 2))


class _Calls(nn.Module):
    """Makes a case's call, for the tuner to see."""

    def forward(self, contest: Contest) -> None:
        contest.ours()


def run(ours: Maskforge, chosen: Sequence[Case]) -> Iterator[dict[str, Any]]:
    maskforge.configure(database=ours.database, on_miss="heuristic", batches=[])
    options: Any = {"freeze": True, "effort": ours.effort, "progress": False}
    for case in chosen:
        contest = Contest(case, ours.seed)
        results = _attempt("tuning", partial(mft.tune, _Calls(), (contest,), **options))
        us = _attempt(case.id, partial(contest.time_us, contest.ours))
        if us is None:
            yield {"id": case.id, "error": "see the log"}
            continue
        flex = [_attempt("flex", partial(contest.flex_us, each)) for each in FLEX_SETTINGS]
        flop = 4 * int(contest.block_mask.to_dense().sum()) * BLOCK**2 * HEADS * case.head_size
        yield {
            "id": case.id,
            "us": us,
            "family": results[0].family if results else "heuristic",
            "flop": flop,
            "peers": {
                "flex": min(filter(None, flex), default=None),
                "fa4": _attempt("fa4", contest.fa4_us),
            },
            "floor_us": floor_us(4 * contest.q.nbytes, flop),
        }
