"""Which of a model's layers a call is to convert."""

import fnmatch
from collections.abc import Sequence

from torch import nn

from ..._errors import InputError
from ._readers import reader_of, user_of
from ._ties import Tie, role_of


def _heads(model: nn.Module) -> set[nn.Module]:
    """Of Hugging Face's language models, with any adapter's layers."""
    getters = (each for each in model.modules() if hasattr(type(each), "get_output_embeddings"))
    heads = [each.get_output_embeddings() for each in getters]  # type: ignore[operator]
    heads += [each for name, each in model.named_modules() if name.split(".")[-1] == "lm_head"]
    return {
        each
        for head in heads
        if isinstance(head, nn.Module)
        for each in (head, head._modules.get("base_layer"))
        if each is not None
    }


def _patterns(names: Sequence[str], argument: str, given: str | Sequence[str]) -> list[str]:
    patterns = [given] if isinstance(given, str) else list(given)
    for pattern in patterns:
        if not any(_matches(name, [pattern]) for name in names):
            deeper = any(_matches(name, [f"*.{pattern}"]) for name in names)
            hint = f"; did you mean '*.{pattern}'?" if deeper else "; see named_modules()"
            raise InputError(f"{argument} has {pattern!r}, which names no module{hint}")
    return patterns


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """A pattern also covers the modules below the one that it names."""
    return any(
        fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")
        for pattern in patterns
    )


def _reader(model: nn.Module, name: str, tie: Tie) -> str | None:
    path = name.rpartition(".")[0]
    for source in tie.opening.sources.values() if tie.opening else ():
        if user := user_of(model, path, source.weight):
            return user
    return reader_of(model, name)


def select(
    model: nn.Module,
    ties: Sequence[Tie],
    include: str | Sequence[str],
    exclude: str | Sequence[str],
    *,
    is_lossy: bool,
    is_masked: bool = False,
) -> None:
    """Gives an obstacle to those that are not asked for, or that only their name may ask for."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    names += [name for tie in ties for name in tie.modules]
    include, exclude = _patterns(names, "include", include), _patterns(names, "exclude", exclude)
    by_name, heads = [pattern for pattern in include if not pattern.endswith("*")], _heads(model)

    def caution(name: str, tie: Tie) -> str | None:
        spellings = name, name.removesuffix(".base_layer")
        if any(fnmatch.fnmatchcase(own, pattern) for own in spellings for pattern in by_name):
            return None
        if tie.modules[name] in heads:
            return "it is a language model's head"
        if is_lossy and (role := role_of(model, name)):
            return f"it is {role}"
        reader = _reader(model, name, tie)
        return reader and f"{reader} reads its weight as a matrix"

    for tie in ties:
        left = [n for n in tie.modules if not _matches(n, include) or _matches(n, exclude)]
        if len(left) == len(tie.modules):
            tie.obstacle = "it is excluded"
        elif left:
            tie.obstacle = f"it is tied to {left[0]}, which is excluded"
        elif not tie.obstacle and not is_masked and tie.first.weight.is_meta:
            tie.obstacle = "it has no values"
        elif not tie.obstacle and not is_masked:
            for reason in filter(None, [caution(name, tie) for name in tie.modules]):
                tie.obstacle = f"{reason}; name it in `include` to convert it"
