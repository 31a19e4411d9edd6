"""Every kind of quantised cache, made from a plain one."""

import torch

import accel
from accel import QuantizedKV

OWN = {
    **{name: (name, {}) for name in ("fp8", "fp8_e4m3fnuz", "fp8_e5m2", "int8", "int4", "mxfp4")},
    **{f"int4 in {n}": ("int4", {"groups": n}) for n in (2, 4, 8)},
    "fp8 per head": ("fp8", {"scale": "head"}),
    "int8 per tensor": ("int8", {"scale": "tensor"}),
}
BARE = {"bare e4m3": torch.float8_e4m3fn, "bare e5m2": torch.float8_e5m2}
XFORMERS = {
    "xformers int4": ("int4", 1),
    "xformers int4 in 4": ("int4", 4),
    "xformers fp8": ("fp8", 1),
}
KINDS = [*OWN, *BARE, *XFORMERS]


def xformers_rows(x, format, groups):
    """`x` in xformers' layout: packed int32 rows, and for fp8 the words of scale and shift."""
    x = x.float().unflatten(-1, (groups, -1))
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    shift, steps = (low, 15) if format == "int4" else ((low + high) / 2, 896)
    scale = (high - low) / steps + 1e-4
    words = torch.cat([scale, shift], -1).half().contiguous().view(torch.int32)[..., 0]
    codes = ((x - shift) / scale).flatten(-2).contiguous()
    if format != "int4":
        return codes.to(torch.float8_e4m3fn).view(torch.int32), words[..., 0]
    nibbles = codes.nan_to_num().round().int().unflatten(-1, (-1, 8))
    packed = (nibbles << 4 * torch.arange(8, device=x.device)).sum(-1).int()
    return torch.cat([words, packed], -1), None


def in_kind(x, kind, rng=None):
    """Quantises `x`. NaN slots get NaN scales or codes. With `rng`, rows may be unaligned."""
    if kind is None:
        return x
    if kind in BARE:
        return torch.empty_strided(x.shape, x.stride(), dtype=BARE[kind], device=x.device).copy_(x)
    if kind in XFORMERS and x.shape[-1] % 8 == 0:
        format, groups = XFORMERS[kind]
        packed, words = xformers_rows(x, format, groups)
        return QuantizedKV.from_xformers(packed, format, groups=groups, scale_shift=words)
    format, options = OWN.get(kind, OWN["fp8"])
    cache = accel.quantize_kv(x, format, backend="reference", **options)
    if rng is None or rng.random() < 0.7:
        return cache
    data = torch.nn.functional.pad(cache.data.view(torch.uint8), (1, 2), value=255)[..., 1:-2]
    return QuantizedKV(data, cache.scales.contiguous(), format)


def stored(cache):
    """The tensors that hold a cache."""
    parts = [cache] if isinstance(cache, torch.Tensor) else [cache.data, cache.scales]
    return [part for part in parts if part is not None]


def same_bits(a, b):
    def as_integers(x):
        return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.element_size()])

    pairs = zip(stored(a), stored(b), strict=True)
    return all(torch.equal(as_integers(x), as_integers(y)) for x, y in pairs)
