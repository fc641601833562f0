"""A text file as calls of a language model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._errors import InputError
from ._architectures import is_linear

_TOKENS_PER_CALL = 512
_MIN_TOKENS, _TOKENS_PER_INPUT = 16384, 8


def read_text(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{file} holds zero bytes, as UTF-16 does; save it as UTF-8")
    if not text.strip():
        raise InputError(f"{file} is empty; give a text like those that the model will see")
    return text


def windows_of(text: str, tokenizer: Any, window: int, least: int, name: object) -> Tensor:
    """[windows, tokens]. Each begins with the tokenizer's start token, if it uses one."""
    start = [each for each in tokenizer("a").input_ids[:1] if each == tokenizer.bos_token_id]
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    own = window - len(start)
    if len(tokens) < least * own:
        raise InputError(
            f"{name} is too short: it has {len(tokens)} tokens, and at least {least * own} are "
            f"needed, for {least} windows of {window}"
        )
    windows = torch.tensor(tokens).unfold(0, own, own)
    return torch.cat([windows.new_tensor(start).expand(len(windows), -1), windows], 1)


def calibration_tokens(model: Any) -> int:
    """Enough for the widest layer but the head."""
    head = model.get_output_embeddings()
    layers = (each for each in model.modules() if is_linear(each) and each is not head)
    widest = max((max(each.weight.shape) for each in layers), default=0)
    return max(_MIN_TOKENS, _TOKENS_PER_INPUT * int(widest))


def calls_of(windows: Tensor, tokens: int | None = None) -> list[dict[str, Any]]:
    """Of equal size, with about so many tokens in all, from all over the text."""
    count = min(len(windows), max((tokens or windows.numel()) // windows.shape[1], 1))
    batch = min(max(_TOKENS_PER_CALL // windows.shape[1], 1), count)
    chosen = windows[torch.linspace(0, len(windows) - 1, count - count % batch).round().long()]
    return [{"input_ids": ids, "labels": ids, "use_cache": False} for ids in chosen.split(batch)]
