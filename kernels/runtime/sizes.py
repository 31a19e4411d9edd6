"""Limits and integer arithmetic that the launchers share."""

# Positions are int32. Below this length, a position plus both sides of a window cannot overflow.
MAX_LENGTH = 1 << 28
MAX_BLOCK = 512  # The maximum width of a tile along the head dimension.


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def most_tiles(rows: int, groups: int, height: int) -> int:
    """The most tiles of `height` that `rows` can need, if each of `groups` has tiles of its own."""
    return (rows + min(groups, rows) * (height - 1)) // height


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
