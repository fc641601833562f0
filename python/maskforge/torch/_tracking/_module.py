"""The base of all layers, which keeps its holder's buffers through moves, copies and loads."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import InputError
from ..._layers import HasKernels, Layer, Request
from . import _distributed, _graphs, _shards
from ._writes import STAMP, is_marked, note_change, notes_of

Record = Callable[[torch.dtype, int], None]  # takes the type and the batch of one product


def modules_with(values: Tensor) -> list[Any]:
    """Those whose values start where these do."""
    modules = notes_of(values).get("maskforge_modules", ())
    # The first FSDP deletes a weight before it sets another.
    homes = {each: each._home() for each in modules if hasattr(each, "weight")}
    return [
        module
        for module, home in homes.items()
        if home.untyped_storage() is values.untyped_storage()
        and home.storage_offset() == values.storage_offset()
    ]


class HeldModule(HasKernels, nn.Module):
    """A module whose mask is in the buffers of a Holder."""

    in_features: int
    out_features: int
    weight: nn.Parameter
    _sharded: Mapping[str, nn.Parameter] = {}  # FSDP2's parameters, by their names

    def extra_repr(self) -> str:
        mask = self._current().mask
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={mask.block}, density={mask.density:.3g}"
        )

    def _holder(self) -> Any:
        raise NotImplementedError

    def _requested(self) -> list[Layer]:
        return [*self._holder().layers()]

    def _home(self) -> Tensor:
        """Its values, or a tensor that goes wherever they go."""
        return self.weight

    def _fans(self) -> tuple[float, float]:
        """The mean numbers of stored inputs and outputs."""
        density = self._current().mask.density
        return max(self.in_features * density, 1), max(self.out_features * density, 1)

    def _stand_in(self, record: Record, *inputs: Any, **more: Any) -> Any:
        """Does what `forward` does, but without kernels. It serves `tune`, as the next two do."""
        raise NotImplementedError

    def _requests(self, dtype: torch.dtype, freeze: bool, **more: Any) -> list[Request]:
        """For the products that were recorded. With `freeze`, only those of inference."""
        raise NotImplementedError

    def _request_kernels(self, dtype: torch.dtype, freeze: bool) -> None:
        """Those that `_requests` were for."""
        raise NotImplementedError

    def _attach(self) -> None:
        holder = self._holder()
        if not holder.buffers:
            holder.place(self._home().device)
        self._buffers.update(holder.buffers)
        self._token = holder.token
        holder.modules.add(self)
        self._note_home()
        _distributed.watch_wrappers()

    def _note_home(self) -> None:
        notes_of(self._home()).setdefault("maskforge_modules", weakref.WeakSet()).add(self)
        note_change()

    def _stored(self) -> list[Tensor]:
        """What stands for the mask among an operation's arguments."""
        own = self._holder().buffers
        stored: list[Any] = [self._buffers[name] for name in own]
        if _graphs.is_compiling_in_process() and all(
            self._buffers[name] is buffer for name, buffer in own.items()
        ):
            return [self._token]
        return stored

    def _current(self) -> Any:
        """The holder of what its buffers say now. `functional_call`, for one, puts others there."""
        holder = self._holder()
        buffers: dict[str, Any] = self._buffers
        for name, own, storage, notes, known in holder.watched:
            if buffers[name] is not own:
                return self._of_other_buffers()
            # As `stamp(own) != known`, which each call would pay twice as much for.
            if not is_marked(own) or own.untyped_storage() is not storage or notes[STAMP] != known:
                holder.sync()
        return holder

    def _of_other_buffers(self) -> Any:
        holder = self._holder()
        holder.sync()
        stored: list[Any] = [self._buffers[name] for name in holder.buffers]
        if any(each.is_meta for each in stored):
            return holder
        return holder._of_content(stored, holder.settings(), holder)

    def _reclaim(self) -> Any:
        """Its own holder, after that has taken over from any buffers that were assigned."""
        holder, current = self._holder(), self._current()
        if current is not holder:
            holder._overwritten([*current.arrays().values()])
            holder.place(self._home().device)
        self._attach()
        return holder

    def _check_whole(self, action: str) -> None:
        if self._holder().is_sharded:
            raise InputError(f"the layer is sharded among ranks; {action} before sharding it")

    def _check_changeable(self) -> None:
        """FSDP2 shards values by slot, so masks can change. Its predecessor flattens them."""
        if not self._sharded:
            self._check_whole("change its mask")

    def _shard_of(self, name: str) -> Any:
        """The parameter that optimisers see, also while FSDP2 has a gathered one in its place."""
        present = getattr(self, name)
        return present if _shards.is_sharded(present) else self._sharded.get(name, present)

    def _moved(self) -> None:
        """Its values have new memory."""
        self._holder().place(self._home().device)
        self._note_home()

    def _take_from_first_rank(self, group: Any) -> None:
        """Adopts or checks that rank's mask, whose values are about to arrive."""
        raise NotImplementedError

    def _agree_before_sharding(self, shards: Tensor) -> None:
        """If it can, gives ranks with different masks the first one's, with its values."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        holder, before = self._reclaim(), self._home().detach()
        # Casts and `to_empty` must not reach the mask.
        self._buffers.update(dict.fromkeys(holder.buffers))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._attach()
        home = self._home()
        if home.untyped_storage() is not before.untyped_storage():
            self._moved()
        if home.is_cpu and not (holder.is_sharded or holder.on_host) and home.is_shared():
            for buffer in holder.buffers.values():
                buffer.share_memory_()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "weight_gates") and _shards.is_sharded(value):
            if not self._holder().is_sharded:
                self._agree_before_sharding(value)
                mesh = value.device_mesh
                _distributed.shard(self, mesh.device_type, mesh.get_all_groups())
                self._holder().group = _shards.group_of(value)
            vars(self).setdefault("_sharded", {})[name] = value
        super().__setattr__(name, value)
        if name == "weight" and "_token" in vars(self) and not self._holder().is_sharded:
            self._note_home()

    def __getstate__(self) -> dict[str, Any]:
        self._reclaim()
        buffers = self._buffers | dict.fromkeys(self._holder().buffers)
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_buffers": buffers, "_token": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._holder().is_copy = True
        self._attach()

    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._current()
        super()._save_to_state_dict(*arguments, **options)

    def _fitted(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Adopts or checks the saved mask, and gives the entries to load in place of those saved.

        An entry of None is dropped.
        """
        raise NotImplementedError

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        error_messages = others[-1]
        before = self._home().untyped_storage()
        self._attach()
        try:
            with torch.no_grad():
                fitted = state | self._fitted(state, prefix)
        except InputError as error:
            error_messages.append(str(error))
            return
        fitted = {key: value for key, value in fitted.items() if value is not None}
        super()._load_from_state_dict(fitted, prefix, *others)
        if self._home().untyped_storage() is not before:
            self._moved()
        self._attach()
