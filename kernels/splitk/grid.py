"""Chooses split-K's grid on the host, from shapes and the GPU. See `schedule` for the terms."""

from accel._calls.attention import AttentionSpec
from accel._tuning.config import Config
from ..attention.arguments import WHOLE_CALL, Part
from ..runtime.sizes import cdiv
from .arguments import SplitKGrid

MOST_DECODE_ROWS = 64
"""The query rows per KV head up to which a sequence is limited by memory, not by arithmetic."""

NARROW_ROWS = 8
"""The rows of a tile whose products are transposed, so that it needs no padding to 16."""

_MIN_KEYS_PER_WORKER = 64
_SHORT_KEYS = 1024
_MIN_INVARIANT_KEYS = 512  # Per batch-invariant split: enough to hide its start-up and merge.
_INVARIANT_FLOATS = 1 << 19  # The budget for a batch-invariant sequence's partial results.
_MERGE_KEYS = 448  # Merging uneven splits costs a worker about as much as this many more keys.


def wanted_rows(spec: AttentionSpec, part: Part = WHOLE_CALL) -> int:
    """The query rows that a typical sequence of `part` has for each KV head."""
    if part.prefix_queries:
        return max(16, spec.batch * int(part.prefix_queries) * spec.group)
    if not spec.packed_q:
        return spec.queries * spec.group
    typical = min(spec.max_queries, cdiv(spec.queries, max(spec.batch, 1)))
    # Beside a prompt, sequences have one query or a few drafts, unless all may be equally long.
    if spec.uses("batch_invariant") or (part.decode_queries and not may_be_even_decode(spec)):
        typical = 1
    # Any tile height is correct for a packed batch. A floor of 16 means fewer variants to compile.
    is_narrow = can_be_narrow(spec) and spec.max_queries * spec.group <= NARROW_ROWS
    return NARROW_ROWS if is_narrow else max(16, typical * spec.group)


def can_be_narrow(spec: AttentionSpec) -> bool:
    """Whether a call is bound by instructions, of which a tile of `NARROW_ROWS` saves a third.

    A narrow tile sums in another order, so batch-invariant calls never take one.
    """
    is_quantised = spec.k_encoding is not None and spec.v_encoding is not None
    return is_quantised and spec.dtype.itemsize == 2 and not spec.uses("batch_invariant")


def may_be_even_decode(spec: AttentionSpec) -> bool:
    """Whether packed queries look like a few for each sequence, with no bound to say otherwise."""
    each, rest = divmod(spec.queries, max(spec.batch, 1))
    return not (rest or spec.uses("max_seqlen_q")) and each * spec.group <= MOST_DECODE_ROWS


def min_split(spec: AttentionSpec, config: Config) -> int:
    return 1 if spec.uses("num_splits") else cdiv(_MIN_INVARIANT_KEYS, config.block_n)


def min_share(config: Config) -> int:
    return cdiv(_MIN_KEYS_PER_WORKER, config.block_n)


def paired_stages(spec: AttentionSpec, config: Config) -> int:
    """Stages that keep half as many tiles in flight, rounded up, or 0 to keep the row's stages.

    Two programs with full pipelines ask for more than memory can deliver. Loads then queue, some
    programs fall far behind, and the launch waits for those. A paged loop spends half its stages on
    page numbers, so it has none to spare.
    """
    is_deep = config.num_stages > 3 and not spec.page_size
    return config.num_stages // 2 + 1 if is_deep and config.programs_per_unit == 1 else 0


def most_items(spec: AttentionSpec, rows: int) -> int:
    if spec.packed_q and spec.max_queries * spec.group > rows:
        return spec.batch + spec.queries * spec.group // rows
    return max(1, spec.batch * cdiv(spec.max_queries * spec.group, rows))


def choose_grid(
    spec: AttentionSpec, num_splits: int | None, rows: int, config: Config, compute_units: int
) -> SplitKGrid:
    items, keys = most_items(spec, rows), spec.max_keys
    if spec.left is not None and spec.right is not None and not spec.uses("draft_depths"):
        # A batch-invariant bound must not be below `sequence_work`'s, which adds rows, not queries.
        queries = rows if spec.uses("batch_invariant") else cdiv(rows, spec.group)
        keys = min(keys, spec.left + spec.right + queries)
    key_tiles = max(1, cdiv(keys, config.block_n))
    keys = key_tiles * config.block_n  # A growing cache then keeps its grid until a tile fills.
    programs = compute_units * config.programs_per_unit
    # Packed queries that lie in no sequence have no keys, but need workers if splits are set.
    keyless = spec.packed_q * (cdiv(spec.queries * spec.group, rows) + 1)
    if num_splits is not None:
        splits = min(int(num_splits), key_tiles)  # Further splits would be empty.
        return SplitKGrid(items * splits + keyless, splits)
    if spec.uses("batch_invariant"):
        # Enough splits for one sequence to fill the GPU, within each sequence's scratch budget.
        affordable = _INVARIANT_FLOATS // (2 * rows * spec.value_dim)
        splits = min(programs, affordable) // spec.kv_heads
        useful = cdiv(key_tiles, min_split(spec, config))
        splits = max(1, min(splits, useful * cdiv(spec.queries * spec.group, rows)))
        return SplitKGrid(min(items * useful, spec.batch * splits + items) + keyless, splits)

    # A program alone on its compute unit leaves memory idle at the start of each item, so use two
    # for many short items. Paged items may be short, whatever the width of the page table.
    may_be_short = keys <= _SHORT_KEYS or spec.page_size > 0
    are_many = items * spec.kv_heads >= 2 * programs
    is_paired = config.programs_per_unit == 1 and may_be_short and are_many
    if is_paired:
        programs *= 2
    workers = max(1, min(programs // spec.kv_heads, items * cdiv(key_tiles, min_share(config))))

    # Give up a few workers if the rest divide the items evenly: equal lengths then need little or
    # no merging.
    if items <= workers:
        splits = workers // items
        even = items * (splits if splits < 32 else splits - splits % 8)  # Fills merge groups.
    else:
        even = cdiv(items, cdiv(items, workers))
    extra_keys = items * keys / even - items * keys / workers
    is_worth_it = even >= 0.95 * workers or extra_keys <= _MERGE_KEYS
    divides = items % even == 0 or even % items == 0
    return SplitKGrid(even if is_worth_it and divides else workers, None, is_paired)
