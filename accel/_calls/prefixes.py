"""Groups of sequences that begin with the same pages: how they are found, stored and used.

`prefixes` is an integer `[batch, COLUMNS]`. A group is named by its first sequence, its *leader*.
"""

import torch
from torch import Tensor

from accel._common.checks import INTEGERS, check_count, check_shape, check_tensor
from .attention import QUANTIZED, AttentionSpec

COLUMNS = 4
PAGES, MEMBERS, FIRST, ORDER = range(COLUMNS)
"""Row b holds the pages that sequence b shares; the size of the group that b leads, or 0; where
that group starts in the last column; and the b-th sequence when they are sorted by group."""

# The prefix is attended to with no mask and no positions, so it takes only these options.
_SHARING_FEATURES = {
    "prefixes", "block_table", "kv_lens", "cu_seqlens_q", "max_seqlen_q", "scale", "causal",
    "softcap", "sinks", "draft_mask", "draft_depths", "return_lse", "out_dtype", QUANTIZED,
}  # fmt: skip


def why_unshared(spec: AttentionSpec) -> list[str]:
    """Why a call that has `prefixes` reads them once for each sequence all the same."""
    others = [name for name in spec.features if name not in _SHARING_FEATURES]
    return [f"prefixes are read for each sequence with {', '.join(others)}"] * bool(others)


def find_prefixes(block_table: Tensor, kv_lens: Tensor, page_size: int) -> Tensor:
    """Finds the sequences that begin with the same pages, for `attention`'s `prefixes`.

    There is no sync and the shapes are fixed, so a CUDA graph can hold it. Call it once in a step,
    for all the layers that use `block_table`.
    """
    table = check_tensor("block_table", block_table, INTEGERS, block_table)
    check_shape("block_table", table, ("batch", None), ("max_pages", None))
    check_shape(
        "kv_lens", check_tensor("kv_lens", kv_lens, INTEGERS, table), ("batch", table.shape[0])
    )
    page_size = check_count("page_size", page_size, 1)
    batch, width = table.shape
    if batch == 0 or width == 0:
        return table.new_zeros((batch, COLUMNS), dtype=torch.int32)

    b, depth = (
        torch.arange(batch, device=table.device),
        torch.arange(width, device=table.device) + 1,
    )
    # A page that a sequence has not filled gets a number that matches no other.
    is_full = (depth <= kv_lens[:, None] // page_size) & (table >= 0)
    pages = torch.where(is_full, table.long(), -1 - b[:, None])

    # Sharing d pages among n sequences saves each d * (1 - 1 / n). Each takes its best depth.
    sharers = _count_equal(pages.T.contiguous()).T
    saving, column = (depth * (1 - 1 / sharers)).max(1)
    last_page = pages.gather(1, column[:, None])[:, 0]
    name = torch.where(saving > 0, last_page * width + column, -1 - b)
    names, by_name = name.sort(stable=True)
    leader = by_name[torch.searchsorted(names, name)]

    # The same last page suggests the same earlier ones, but only comparing them shows it.
    agrees = ((pages == pages[leader]) | (depth > column[:, None] + 1)).all(1)
    leader = torch.where(agrees, leader, b)
    leaders, order = leader.sort(stable=True)
    size = _count_equal(leader)
    shared, members = (column + 1) * (size > 1), size * ((size > 1) & (leader == b))
    return torch.stack([shared, members, torch.searchsorted(leaders, b), order], 1).int()


def _count_equal(x: Tensor) -> Tensor:
    """How often each value occurs along the last axis."""
    ordered = x.sort().values
    return torch.searchsorted(ordered, x, right=True) - torch.searchsorted(ordered, x)


def groups_of(prefixes: Tensor) -> list[tuple[int, list[int]]]:
    """Each group's shared pages and its members, leader first, read on the host."""
    rows = prefixes.tolist()
    order = [row[ORDER] for row in rows]
    return [
        (row[PAGES], order[row[FIRST] : row[FIRST] + row[MEMBERS]]) for row in rows if row[MEMBERS]
    ]


def check_prefixes(prefixes: Tensor, table: Tensor) -> None:
    """For CPU tensors. Catches prefixes that were found for another block table."""
    shared = [0] * len(table)
    for pages, members in groups_of(prefixes):
        is_group = members and all(0 <= b < len(table) for b in members)
        if is_group and (table[members, :pages] == table[members[0], :pages]).all():
            for b in members:
                shared[b] = min(max(pages, 0), table.shape[1])
    if shared != prefixes[:, PAGES].tolist():
        raise ValueError("prefixes: expected the result of find_prefixes for this block_table")
