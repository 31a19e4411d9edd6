"""The mask hook, which turns a model's mask into `accel.attention` options once a forward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function
from transformers.utils.import_utils import is_tracing

from accel._common.torch_state import is_watched, transforms_active
from ._opaque import Opaque
from ._positions import Packing

Options = dict[str, Any]


class Mask(Opaque):
    """Stands in for a mask of `shape`. Given `used`, `options` cover only the first `used` keys.

    Given `packing`, the layers must also keep apart any sequences that `position_ids` mark.
    `is_local` says that the mask keeps each query within a window or a chunk.
    """

    MISUSE = (
        "this model computes with its attention mask, which attn_implementation='accel' keeps as "
        "lengths; use 'sdpa' or 'eager' for it"
    )
    ndim = 4  # With a static cache, `generate` makes the mask and passes it in as a 4-D one.

    def __init__(
        self,
        shape: tuple[int, ...],
        options: Options,
        used: int | None = None,
        packing: Packing | None = None,
        is_local: bool = False,
    ) -> None:
        self.shape, self.options, self.used, self.packing = shape, options, used, packing
        self.is_local = is_local

    def options_for(self, batch: int) -> Options:
        """A copy of the options. A mask of one row serves every row of the batch."""
        options = {**self.options}
        if self.shape[0] == 1 and batch != 1:
            for name in ("kv_starts", "kv_lens"):
                if name in options:
                    options[name] = options[name].repeat(batch)
        return options

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Mask:
        """A model that is spread over several devices moves its mask to each layer's device."""
        if isinstance(device, torch.dtype):
            raise TypeError(self.MISUSE)
        moved = {
            name: x.to(device, non_blocking=non_blocking) if isinstance(x, Tensor) else x
            for name, x in self.options.items()
        }
        return Mask(self.shape, moved, self.used, self.packing, self.is_local)


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
) -> Mask | Tensor:
    """Never returns None: a model that bypasses the attention hook would then run unmasked."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    shape, is_local = (batch_size, 1, q_length, kv_length), local_size is not None
    # `end` must not alias `q_offset`, which a static cache advances in place.
    end = q_offset + (q_length - kv_offset)
    has_spare_slots = isinstance(end, Tensor) or end < kv_length
    is_first_pass = not isinstance(q_offset, Tensor) and q_offset == 0

    # Both `allow_*_skip` flags are false if a model overlays another pattern on the mask or
    # computes with the mask, and also in every decode step with a static cache.
    is_stock = allow_is_causal_skip or allow_is_bidirectional_skip
    options: Options | None = None
    if mask_function is causal_mask_function and (is_stock or (has_spare_slots and q_length == 1)):
        options = {"causal": True}
    elif mask_function is bidirectional_mask_function and is_stock:
        options = {}
    elif is_stock and local_size is not None and _is_window(config, local_size):
        if allow_is_causal_skip:
            options = {"causal": True, **_window(local_size - 1, 0, kv_length)}
        elif is_first_pass and q_length == kv_length:
            options = _window(local_size, local_size, kv_length)

    if options is None:
        keep = masking_utils.sdpa_mask(
            batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset,
            kv_offset=kv_offset, mask_function=mask_function, attention_mask=attention_mask,
            allow_is_causal_skip=False, use_vmap=use_vmap, device=device,
        )  # fmt: skip
        if is_stock or (has_spare_slots and mask_function is not bidirectional_mask_function):
            return Mask(shape, _bounded(keep), is_local=is_local)
        # Models expect an additive mask from every implementation but SDPA.
        return torch.where(keep, keep.new_zeros((), dtype=dtype), torch.finfo(dtype).min)

    used, live_end = None, None
    if has_spare_slots and "causal" in options:
        if is_first_pass:
            used = kv_length = q_length
        elif isinstance(end, Tensor):
            live_end = end.expand(batch_size)
        else:
            live_end = torch.full((batch_size,), end, device=device)

    # transformers finds packed sequences only if there is no cache and no `attention_mask`.
    # Other bidirectional masks than a decoder's may be for cross-attention, which is not packed.
    is_decoder = "causal" in options or not getattr(config, "is_causal", True)
    may_be_packed = is_decoder and is_first_pass and q_length > 1 and q_length == kv_length
    unread = None
    if attention_mask is not None:
        keep = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        keep = keep[:, kv_offset : kv_offset + kv_length].expand(batch_size, -1)
        if is_first_pass and q_length > 1 and not is_tracing(keep):
            padding = _inspected_padding(keep)
            options.update(padding)
            may_be_packed = may_be_packed and not padding
        elif live_end is not None or "causal" not in options or not _is_plainly_full(keep):
            options.update(_any_padding(keep, live_end))
            unread = keep
    elif live_end is not None:
        options["kv_lens"] = live_end.contiguous()
    packing = Packing(unread) if may_be_packed else None
    return Mask(shape, options, used, packing, is_local)


def _is_window(config: Any, local_size: int) -> bool:
    """Whether `local_size` is a sliding window, not a chunk or a model's own local pattern."""
    layer_types = getattr(config, "layer_types", None)
    return (
        local_size == getattr(config, "sliding_window", None)
        and local_size != getattr(config, "attention_chunk_size", None)
        and (layer_types is None or "sliding_attention" in layer_types)
    )


def _window(left: int, right: int, keys: int) -> Options:
    """A window that hides no key is left out, to keep a plain call fast."""
    return {"window": (left, right)} if left < keys - 1 else {}


def _first_kept(keep: Tensor) -> Tensor:
    return keep.int().argmax(-1)


def _is_plainly_full(keep: Tensor) -> bool:
    """Whether `keep` is known to be all ones. Only a CPU mask is read, since that needs no sync."""
    if not keep.is_cpu or is_tracing(keep) or transforms_active() or is_watched():
        return False
    return bool(keep.all())


def _any_padding(keep: Tensor, end: Tensor | None) -> Options:
    """Options for any padding mask: starts and lengths bound the work, and a bias hides holes."""
    starts = _first_kept(keep)
    options = {"kv_starts": starts, "bias": keep[:, None, None].contiguous()}
    if end is not None:
        options["kv_lens"] = (end - starts).clamp(min=0)
    return options


def _inspected_padding(keep: Tensor) -> Options:
    """Spends one sync to see whether lengths alone describe `keep`, as a bias slows prefill."""
    on_host = keep.cpu()
    earlier, later = on_host[:, :-1], on_host[:, 1:]
    if on_host.all():
        return {}
    if (earlier <= later).all():
        return {"kv_starts": (~keep).sum(-1)}
    if (earlier >= later).all():
        return {"kv_lens": keep.sum(-1), "align": "top_left"}
    return _any_padding(keep, None)


def _bounded(keep: Tensor) -> Options:
    """Options for a dense mask: `keep` as the bias, and the range of keys that some query sees."""
    seen = keep.any(2)[:, 0]
    starts = _first_kept(seen)
    ends = (seen * torch.arange(1, seen.shape[1] + 1, device=seen.device)).amax(-1)
    return {"kv_starts": starts, "kv_lens": ends - starts, "bias": keep}
