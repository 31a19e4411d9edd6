"""AMD's GPUs, which ROCm builds of torch call "cuda" devices."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from .vendor import Capabilities, Chip, Options, Vendor

_UNIT_BANDWIDTHS = {"gfx90a": 16, "gfx942": 20, "gfx950": 31}  # RDNA's cards have about 10.


class Amd(Vendor):
    name, device_type, runtime = "rocm", "cuda", "hip"
    communication_backend = "nccl"
    visibility_variable = "HIP_VISIBLE_DEVICES"
    graph_class = "CUDAGraph"
    targets: Mapping[str, Chip] = {
        "gfx90a": Chip(104, 64, 64 << 10),
        "gfx942": Chip(304, 64, 64 << 10),
        "gfx950": Chip(256, 64, 160 << 10),
        "gfx1100": Chip(96, 32, 64 << 10),
        "gfx1201": Chip(64, 32, 64 << 10),
    }
    compiler_options: Mapping[str, Collection[Any]] = {
        "waves_per_eu": range(9), "matrix_instr_nonkdim": (0, 16, 32), "kpack": (1, 2),
    }  # fmt: skip

    def is_torch_build(self) -> bool:
        return bool(torch.version.hip)

    def probe(self, properties: Any) -> tuple[str, Chip]:
        arch, units = properties.gcnArchName.partition(":")[0], properties.multi_processor_count
        if arch.startswith("gfx9"):
            return arch, Chip(units, 64, (160 if arch == "gfx950" else 64) << 10)
        # RDNA reports workgroup processors, which are pairs of compute units.
        return arch, Chip(2 * units, 32, 64 << 10)

    def capabilities(self, arch: str) -> Capabilities:
        is_cdna = arch.startswith("gfx9")
        matrix: Options = (("matrix_instr_nonkdim", 16),) * is_cdna
        matrix += (("kpack", 2),) * (arch in ("gfx90a", "gfx942"))
        has_ocp_fp8 = arch.startswith(("gfx950", "gfx12"))
        return Capabilities(
            fp8="e4m3fnuz" if arch == "gfx942" else "e4m3fn" if has_ocp_fp8 else None,
            scaled_mma=("amdgcn", "v_mfma_scale_f32") if arch == "gfx950" else None,
            await_stores="s_waitcnt vmcnt(0)" if is_cdna else None,
            acquires_by_barrier=not is_cdna,
            thread_registers=256,
            unit_registers=(128 if is_cdna else 96) << 10,
            unit_bandwidth=_UNIT_BANDWIDTHS.get(arch, 10),
            tile_copies=1 if is_cdna else 4 if arch.startswith("gfx11") else 2,
            # From Triton 3.6, waves_per_eu is a maximum too, so the likeliest row leaves it free.
            likely_options=(matrix, (("waves_per_eu", 2), *matrix)),
        )

    def triton_target(self, arch: str) -> tuple[str, str]:
        return "hip", arch
