"""The host's half of the split-K schedule: a rule of the shape and the card, blind to lengths."""

from __future__ import annotations

from accel._problem import Spec
from accel._tuning.config import Config
from accel.kernels.arguments import Schedule

_MIN_KEYS_PER_LANE = 64
_FAN_IN_FLOATS = 16 << 10


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def wanted_rows(spec: Spec) -> int:
    """The query rows that a typical sequence has for each KV head."""
    if not spec.packed_q:
        return spec.queries * spec.group
    # Any tile is right for any packed batch. A floor keeps their number, and the compiles, few.
    return max(16, min(spec.max_queries, cdiv(spec.queries, max(spec.batch, 1))) * spec.group)


def min_share(config: Config) -> int:
    return cdiv(_MIN_KEYS_PER_LANE, config.block_n)


def most_items(spec: Spec, rows: int) -> int:
    if spec.packed_q and spec.max_queries * spec.group > rows:
        return spec.batch + spec.queries * spec.group // rows
    return max(1, spec.batch * cdiv(spec.max_queries * spec.group, rows))


def choose_schedule(
    spec: Spec, num_splits: int | None, rows: int, config: Config, compute_units: int
) -> Schedule:
    items, keys = most_items(spec, rows), spec.max_keys
    if spec.left is not None and spec.right is not None:
        keys = min(keys, spec.left + spec.right + cdiv(rows, spec.group))
    key_tiles = max(1, cdiv(keys, config.block_n))
    fan_in = max(4, _FAN_IN_FLOATS // (rows * spec.value_dim))
    if num_splits is not None:
        splits = min(int(num_splits), key_tiles)  # Any more would be empty.
        return Schedule(items * splits, splits, fan_in)

    lanes = compute_units * config.programs_per_unit // spec.kv_heads
    lanes = max(1, min(lanes, items * cdiv(key_tiles, min_share(config))))
    return Schedule(lanes, None, fan_in)
