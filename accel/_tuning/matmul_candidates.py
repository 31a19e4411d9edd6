"""The settings that `accel tune` tries for the block-scaled product."""

from __future__ import annotations

from accel._device import Device
from accel._tuning.candidates import Options, vendor_options
from accel._tuning.config import Config
from accel._tuning.table import Shape

# Rows of the weights, elements of K, warps and stages.
_FEW_ROWS = [
    (64, 256, 4, 3), (64, 256, 4, 4), (128, 256, 4, 3), (128, 256, 8, 3), (64, 512, 4, 3),
    (32, 256, 2, 3), (32, 512, 4, 3), (64, 256, 2, 3), (128, 128, 4, 4),
]  # fmt: skip
_MANY_ROWS = [(128, 128, 8, 3), (128, 256, 8, 3), (128, 128, 4, 3), (64, 128, 4, 3), (64, 64, 4, 3)]
_MOST_SCALED_ROWS = 128  # Decoding x takes registers too.


def matmul_candidates(device: Device, shape: Shape) -> list[Config]:
    traits, is_nvidia = dict(shape), device.vendor == "cuda"
    is_scaled, rows = traits["activations"] == "scaled", traits["rows"]
    block_m = min(rows, _MOST_SCALED_ROWS if is_scaled else 256)
    own: Options = tuple(x for x in vendor_options(device)[0] if x[0] != "prefetch")
    ways: list[Options] = [(), (("weights_first", True),)]
    ways += [(("dot_scaled", True),)] * is_scaled
    found = [
        Config(block_m, block_n, warps, stages if is_nvidia else 2, 1, own + way, block_k)
        for way in ways
        for block_n, block_k, warps, stages in (_FEW_ROWS if rows <= 32 else _MANY_ROWS)
    ]
    # Its tiles serve only the calls whose dtypes differ, so they need only be safe.
    decoding = Config(64, 64, 4, 2, 1, (*own, ("dequantize", True)), 64)
    return list(dict.fromkeys([*found, decoding]))
