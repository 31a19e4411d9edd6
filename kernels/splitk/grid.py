"""The host's half of the split-K schedule: a rule of the shape and the card, blind to lengths."""

from accel._calls.attention import AttentionSpec
from accel._tuning.config import Config
from ..runtime.sizes import cdiv
from .arguments import SplitKGrid

_MIN_KEYS_PER_WORKER = 64
_SHORT_KEYS = 1024
_MIN_INVARIANT_KEYS = 512  # In a split: enough to hide its start and its merge.
_INVARIANT_FLOATS = 1 << 19  # Of partial results, for each sequence.
_MERGE_KEYS = 448  # Untidy splits cost a worker about as long as this many more keys.


def wanted_rows(spec: AttentionSpec) -> int:
    """The query rows that a typical sequence has for each KV head."""
    if not spec.packed_q:
        return spec.queries * spec.group
    if spec.uses("batch_invariant"):
        return max(16, spec.group)
    # Any tile is right for any packed batch. A floor keeps their number, and the compiles, few.
    return max(16, min(spec.max_queries, cdiv(spec.queries, max(spec.batch, 1))) * spec.group)


def min_split(spec: AttentionSpec, config: Config) -> int:
    return 1 if spec.uses("num_splits") else cdiv(_MIN_INVARIANT_KEYS, config.block_n)


def min_share(config: Config) -> int:
    return cdiv(_MIN_KEYS_PER_WORKER, config.block_n)


def most_items(spec: AttentionSpec, rows: int) -> int:
    if spec.packed_q and spec.max_queries * spec.group > rows:
        return spec.batch + spec.queries * spec.group // rows
    return max(1, spec.batch * cdiv(spec.max_queries * spec.group, rows))


def choose_grid(
    spec: AttentionSpec, num_splits: int | None, rows: int, config: Config, compute_units: int
) -> SplitKGrid:
    items, keys = most_items(spec, rows), spec.max_keys
    if spec.left is not None and spec.right is not None:
        # An invariant call's bound must not be below the kernel's, which counts rows.
        queries = rows if spec.uses("batch_invariant") else cdiv(rows, spec.group)
        keys = min(keys, spec.left + spec.right + queries)
    key_tiles = max(1, cdiv(keys, config.block_n))
    keys = key_tiles * config.block_n  # So a growing cache keeps its grid until a tile is full.
    programs = compute_units * config.programs_per_unit
    # Packed queries that follow the last sequence have no keys, but with splits they need workers.
    trailing = spec.packed_q * cdiv(spec.queries * spec.group, rows)
    if num_splits is not None:
        splits = min(int(num_splits), key_tiles)  # Any more would be empty.
        return SplitKGrid(items * splits + trailing, splits)
    if spec.uses("batch_invariant"):
        # As many as one sequence needs to fill the card, if every sequence can be given the memory.
        affordable = _INVARIANT_FLOATS // (2 * rows * spec.value_dim)
        splits = min(programs, affordable) // spec.kv_heads
        useful = cdiv(key_tiles, min_split(spec, config))
        splits = max(1, min(splits, useful * cdiv(spec.queries * spec.group, rows)))
        return SplitKGrid(min(items * useful, spec.batch * splits + items) + trailing, splits)

    # Alone on its compute unit, a program leaves memory idle while it starts each of many items.
    # That matters if they are short, and a page table's width does not say.
    may_be_short = keys <= _SHORT_KEYS or spec.page_size > 0
    if config.programs_per_unit == 1 and may_be_short and items * spec.kv_heads >= 2 * programs:
        programs *= 2
    workers = max(1, min(programs // spec.kv_heads, items * cdiv(key_tiles, min_share(config))))

    # If workers end where items do, even batches need less merging, or none. That is worth a few.
    if items <= workers:
        splits = workers // items
        tidy = items * (splits if splits < 32 else splits - splits % 8)  # Whole groups to merge.
    else:
        tidy = cdiv(items, cdiv(items, workers))
    extra_keys = items * keys / tidy - items * keys / workers
    is_worth_it = tidy >= 0.95 * workers or extra_keys <= _MERGE_KEYS
    return SplitKGrid(
        tidy if is_worth_it and (items % tidy == 0 or tidy % items == 0) else workers, None
    )
