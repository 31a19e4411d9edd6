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


def make_config(
    device: Device, shape: Shape, tile_kib: int, warps: int, ahead: int, options: Options
) -> Config:
    traits = dict(shape)
    is_fp32 = traits["cache"] == "32-bit"
    key_bytes = 2 * traits["head_dim"] * (4 if is_fp32 else 2)
    # NVIDIA's pipeline spends half of its stages on the page numbers.
    stages = 1 + ahead * (2 if traits["paged"] and device.vendor == "cuda" else 1)
    block_m = MIN_TILE if is_fp32 else traits["rows"]
    return Config(block_m, max(MIN_TILE, (tile_kib << 10) // key_bytes), warps, stages, 2, options)


def candidates(device: Device, shape: Shape) -> list[Config]:
    """Each compiles separately. `programs_per_unit` does not, so the tuner varies that itself."""
    settings = _NVIDIA if device.vendor == "cuda" else _OTHERS
    found = (make_config(device, shape, *s, o) for o in vendor_options(device) for s in settings)
    return list(dict.fromkeys(found))
