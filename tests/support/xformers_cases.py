"""A small bias of each class, from whichever `attn_bias` module is given, and tensors for it."""

from typing import NamedTuple

import torch

from accel.compat.xformers import attn_bias
from tests.support.harness import DEVICE, ints, randn

GROUPS, HEADS, DIM, PAGE = 2, 2, 128, 64
KEYS, PADDING, STARTS = [70, 5, 128], 128, [9, 130, 256, 384]
TABLE = [[4, 1], [0, 5], [3, 2]]
UNEVEN, EVEN = [3, 1, 4], [2, 2, 2]
CLASSES = [name for name in attn_bias.__all__ if "Mask" in name]


class Case(NamedTuple):
    bias: object
    batch: int
    queries: int
    keys: int


def case(name, module=attn_bias, lengths=UNEVEN):
    """Builds a bias with calls that xformers and the front share. Their default devices differ."""
    kind, queries = getattr(module, name), sum(lengths)
    if "BlockDiagonal" not in name:
        arguments = {
            "LowerTriangularMaskWithTensorBias": (tensor_bias(2, 5, 9),),
            "LowerTriangularFromBottomRightLocalAttentionMask": (3,),
            "LocalAttentionFromBottomRightMask": (2, 1),
        }
        return Case(kind(*arguments.get(name, ())), 2, 5, 9)
    if "Keys" not in name:
        full = module.BlockDiagonalMask.from_seqlens(lengths, [5, 2, 9])
        forms = [
            full,
            full.make_causal(),
            full.make_causal_from_bottomright(),
            full.make_local_attention(2),
            full.make_local_attention_from_bottomright(2),
        ]
        return Case(next(x for x in forms if type(x) is kind), 1, queries, 16)

    table = ints(TABLE)
    if "Paged" in name and "Gappy" in name:
        gappy = module.BlockDiagonalGappyKeysMask.from_seqlens(lengths, STARTS, KEYS, device=DEVICE)
        bias = gappy.make_paged(table, PAGE, PADDING, kind)
    elif "Paged" in name:
        bias = kind.from_seqlens(lengths, KEYS, table, PAGE)
    elif "Gappy" in name:
        bias = kind.from_seqlens(lengths, STARTS, KEYS)
    elif "Local" in name:
        window = (4,) if "Causal" in name else (3, 1)
        bias = kind.from_seqlens_local(lengths, PADDING, KEYS, *window)
    else:
        bias = kind.from_seqlens(lengths, PADDING, KEYS)
    return Case(bias, 1, queries, 3 * PADDING)


def tensor_bias(batch, queries, keys, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(batch, GROUPS, HEADS, queries, keys, generator=generator).to(DEVICE, dtype)


def shared(x):
    """`[B, M, G, ...]` with a stride-0 H after G."""
    return x.unsqueeze(3).expand(*x.shape[:3], HEADS, *x.shape[3:])


def grouped_qkv(batch, queries, keys, dtype=torch.float32):
    k, v = (shared(randn(batch, keys, GROUPS, DIM, dtype=dtype)) for _ in "kv")
    return randn(batch, queries, GROUPS, HEADS, DIM, dtype=dtype), k, v


def packed_cache(format, keys, groups=1):
    """Random int32 rows, their fp8 scale words or None, and the dequantised values."""
    rows = (1, keys, GROUPS)
    if format == "int4":
        codes = torch.randint(16, (*rows, DIM), dtype=torch.uint8)
        data, levels, step = codes[..., ::2] + 16 * codes[..., 1::2], codes.float(), 0.1
    else:
        kind = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
        data = torch.randn(*rows, DIM).to(kind)
        levels, step = data.float(), 0.5
    scale = (step * (1 + torch.rand(*rows, groups))).half()
    shift = (0.1 * torch.randn(*rows, groups) - levels.mean() * scale).half()
    values = levels.unflatten(-1, (groups, -1)) * scale[..., None] + shift[..., None]
    words = torch.stack([scale, shift], -1).flatten(-2).view(torch.int32).to(DEVICE)
    data, values = data.view(torch.int32).to(DEVICE), shared(values.flatten(-2).to(DEVICE))
    if format == "int4":
        return shared(torch.cat([words, data], -1)), None, values
    return shared(data), shared(words[..., 0]), values
