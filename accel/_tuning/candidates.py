"""The settings that `accel tune` tries."""

from __future__ import annotations

from accel._device import Device
from accel._tuning.config import MIN_TILE, Config
from accel._tuning.table import Shape

Options = tuple[tuple[str, int | str | bool], ...]

# The bytes of K and V in a tile, in KiB; the warps; and the tiles that are loaded ahead.
_NVIDIA = [
    (32, 4, 2), (16, 4, 2), (32, 8, 2), (16, 2, 2), (16, 4, 3), (32, 4, 1), (64, 8, 2), (32, 4, 3),
]  # fmt: skip
# Decoding codes takes so many instructions that barriers between warps tell.
_NVIDIA_QUANTISED = [
    (4, 1, 2), (8, 1, 2), (32, 4, 2), (16, 2, 2), (16, 4, 2), (8, 2, 2), (4, 1, 3), (8, 4, 2),
]  # fmt: skip
_OTHERS = [
    (32, 4, 0), (16, 4, 0), (32, 2, 0), (16, 2, 0), (16, 4, 1), (32, 4, 1), (32, 8, 0), (16, 8, 0),
]  # fmt: skip


def vendor_options(device: Device) -> list[Options]:
    """The likeliest first."""
    if device.vendor == "rocm":
        is_cdna = device.warp_size == 64
        matrix: Options = (("matrix_instr_nonkdim", 16),) * is_cdna
        matrix += (("kpack", 2),) * (device.arch in ("gfx90a", "gfx942"))
        return [(("waves_per_eu", waves), *matrix) for waves in (1, 2)]
    if device.vendor == "xpu":
        return [(("grf_mode", "auto"),), (("grf_mode", "default"),)]
    return [(("launch_pdl", True),) * (device.capability >= (9, 0)) + (("prefetch", True),)]


def is_quantised(shape: Shape) -> bool:
    return dict(shape)["cache"] in ("4-bit", "8-bit")


def key_bytes(shape: Shape) -> int:
    """Of a key and its value, to a power of two. The largest heads hold their own values."""
    traits = dict(shape)
    elements = 512 if traits["head_dim"] == 576 else 2 * traits["head_dim"]
    return int(elements * int(traits["cache"].removesuffix("-bit")) // 8)


def programs_per_unit(config: Config) -> tuple[int, ...]:
    """Single warps come in fours, so that each scheduler of a unit has as many."""
    return (4, 8, 12) if config.num_warps == 1 else (1, 2, 3, 4)


def make_config(
    device: Device, shape: Shape, tile_kib: int, warps: int, ahead: int, options: Options
) -> Config:
    traits = dict(shape)
    is_fp32 = traits["cache"] == "32-bit"
    block_n = min(max(MIN_TILE, (tile_kib << 10) // key_bytes(shape)), 256)
    # NVIDIA's pipeline spends half of its stages on the page numbers.
    stages = 1 + ahead * (2 if traits["paged"] and device.vendor == "cuda" else 1)
    block_m = MIN_TILE if is_fp32 else traits["rows"]
    return Config(block_m, block_n, warps, stages, 2, options)


def candidates(device: Device, shape: Shape) -> list[Config]:
    """Each compiles separately. `programs_per_unit` does not, so the tuner varies that itself."""
    settings = _NVIDIA if device.vendor == "cuda" else _OTHERS
    if is_quantised(shape):
        halved = [(kib // 2, warps, ahead) for kib, warps, ahead in settings]
        settings = _NVIDIA_QUANTISED if device.vendor == "cuda" else halved
    found = (make_config(device, shape, *s, o) for o in vendor_options(device) for s in settings)
    return list(dict.fromkeys(found))
