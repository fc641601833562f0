"""What `tune` needs of a module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..._tuning import Job

# Takes the type and the batch of one product.
Record = Callable[[torch.dtype, int], None]


class Tunable(nn.Module):
    def _stand_in(self, record: Record, *inputs: Any, **more: Any) -> Any:
        """Does what `forward` does, but without kernels."""
        raise NotImplementedError

    def _jobs(
        self, dtype: torch.dtype, batches: Sequence[int], name: str, freeze: bool
    ) -> list[Job]:
        """For the products that were recorded. With `freeze`, only those of inference."""
        raise NotImplementedError

    def _renew(self) -> None:
        """Has each kernel requested anew, so that it is the database's latest winner."""
        raise NotImplementedError

    def _request_kernels(self, dtype: torch.dtype, freeze: bool) -> None:
        """Those that `_jobs` were for."""
        raise NotImplementedError
