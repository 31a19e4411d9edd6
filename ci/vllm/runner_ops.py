"""The bookkeeping that vLLM's CPU runner expects from C++, for greedy sampling with no drafts.

`requests` gives each row of the batch its index in the runner's state, and `starts` the offset of
its first token.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_OPS: list[Callable[..., Any]] = []


def _op(function: Callable[..., Any]) -> Callable[..., Any]:
    _OPS.append(function)
    return function


def install() -> None:
    for function in _OPS:
        setattr(torch.ops._C, function.__name__, function)


def platform() -> str:
    """The entry point in `vllm.platform_plugins`. vLLM cannot be imported until it returns."""
    return f"{__package__}.host_platform.HostPlatform"


def _tokens(requests: Tensor, starts: Tensor, computed: Tensor) -> tuple[Tensor, Tensor]:
    """The request and the position of each token in the batch."""
    rows = torch.repeat_interleave(starts[: len(requests) + 1].diff()).long()
    owners = requests[rows].long()
    return owners, computed[owners] + torch.arange(len(rows)) - starts[rows]


@_op
def init_cpu_memory_env(nodes: list[int]) -> None:
    """Memory needs no binding to a node."""


@_op
def gather_block_table_cpu(table: Tensor, out: Tensor, requests: Tensor, *_: object) -> None:
    out.zero_()[: len(requests)] = table[requests]


@_op
def compute_slot_mapping_cpu(
    table: Tensor, slots: Tensor, requests: Tensor, starts: Tensor, positions: Tensor,
    page_size: int, is_enabled: bool, padding: int,
) -> None:  # fmt: skip
    slots.fill_(padding)
    if is_enabled:
        owners = requests.repeat_interleave(starts[: len(requests) + 1].diff())
        at = positions[: len(owners)]
        slots[: len(owners)] = table[owners, at // page_size] * page_size + at % page_size


@_op
def prepare_prefill_inputs_cpu(
    ids: Tensor, next_ids: Tensor, requests: Tensor, starts: Tensor, all_ids: Tensor,
    prompt_lens: Tensor, computed: Tensor,
) -> None:  # fmt: skip
    """Only a draft model reads `next_ids`. A decode's token is written again afterwards."""
    owners, positions = _tokens(requests, starts, computed)
    ids[: len(owners)] = all_ids[owners, positions]


@_op
def prepare_pos_seq_lens_cpu(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lens: Tensor
) -> None:
    found = _tokens(requests, starts, computed)[1]
    positions[: len(found)] = found
    lens.zero_()[: len(requests)] = computed[requests] + starts[: len(requests) + 1].diff()


@_op
def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor, requests: Tensor, sampled: Tensor, starts: Tensor, lens: Tensor,
    prompt_lens: Tensor, *_: object,
) -> Tensor:  # fmt: skip
    """Returns the index of each row's last token, whose logits are wanted."""
    last = starts[1 : len(requests) + 1].long() - 1
    decodes = lens[: len(requests)] > prompt_lens[requests]
    ids[last[decodes]] = sampled.flatten()[requests[decodes]].to(ids.dtype)
    return last


@_op
def post_update_cpu(
    requests: Tensor, computed: Tensor, last_sampled: Tensor, bin_counts: object, sampled: Tensor,
    counts: Tensor, rejected: Tensor, starts: Tensor, all_ids: Tensor, totals: Tensor,
) -> None:  # fmt: skip
    computed[requests] += starts[: len(requests) + 1].diff().to(computed.dtype)
    owners, tokens = requests[counts > 0], sampled[counts > 0, 0]
    last_sampled.view(-1)[owners] = tokens.to(last_sampled.dtype)
    all_ids[owners, totals[owners]] = tokens.to(all_ids.dtype)
    totals[owners] += 1


@_op
def gumbel_sample_cpu(logits: Tensor, *_: object) -> Tensor:
    return logits.argmax(-1)
