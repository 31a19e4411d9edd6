"""The exchanges between ranks, and their gradients."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel._accelerators.lookup import get_accelerator


def _collective(*names: str) -> Any:
    """The first of `names` that exists, since newer releases of torch renamed the collectives."""
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


def all_gather(every: Tensor, own: Tensor, group: dist.ProcessGroup | None) -> None:
    _collective("all_gather_single", "all_gather_into_tensor")(every, own, group=group)


def _reduce_scatter(own: Tensor, every: Tensor, group: dist.ProcessGroup | None) -> None:
    _collective("reduce_scatter_single", "reduce_scatter_tensor")(own, every, group=group)


def init_process_group(**options: Any) -> None:
    """Starts torch's default group with the accelerator's own backend: NCCL, XCCL or gloo."""
    dist.init_process_group(get_accelerator().communication_backend_name(), **options)


class AllGather(torch.autograd.Function):
    """Joins the ranks' tensors along axis 0. Its gradient is a reduce-scatter."""

    @staticmethod
    def forward(
        ctx: Any, own: Tensor, lengths: list[int], group: dist.ProcessGroup | None
    ) -> Tensor:
        ctx.lengths, ctx.group, longest = lengths, group, max(lengths)
        every = own.new_empty(len(lengths) * longest, *own.shape[1:])
        all_gather(every, _padded(own, longest), group)
        if min(lengths) == longest:
            return every
        return torch.cat([x[:n] for x, n in zip(every.split(longest), lengths, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("accel.distributed.attention has no second derivative")
        lengths, longest = ctx.lengths, max(ctx.lengths)
        every = torch.cat([_padded(x, longest) for x in gradient.split(lengths)])
        own = every.new_empty(longest, *every.shape[1:])
        _reduce_scatter(own, every, group=ctx.group)
        return own[: lengths[dist.get_rank(ctx.group)]], None, None


def _padded(x: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1) + (0, length - len(x))).contiguous()


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and gets `received[r]` from it. Its gradient goes back."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        sent: list[int],
        received: list[int],
        group: dist.ProcessGroup | None,
    ) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return AllToAll.apply(gradient, *ctx.way_back), None, None, None  # type: ignore[no-untyped-call]
