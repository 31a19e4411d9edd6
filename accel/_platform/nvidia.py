"""NVIDIA's GPUs."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .vendor import Capabilities, Chip, Vendor

_UNIT_BANDWIDTHS = {80: 19, 90: 36, 100: 54, 103: 54}  # Cards with HBM. The others have about 11.


class Nvidia(Vendor):
    name = device_type = runtime = "cuda"
    communication_backend = "nccl"
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    graph_class = "CUDAGraph"
    always_has_bf16 = False
    targets: Mapping[str, Chip] = {
        "sm80": Chip(108, 32, 163 << 10),
        "sm86": Chip(84, 32, 99 << 10),
        "sm89": Chip(128, 32, 99 << 10),
        "sm90": Chip(132, 32, 227 << 10),
        "sm100": Chip(148, 32, 227 << 10),
        "sm120": Chip(170, 32, 99 << 10),
    }
    compiler_options: Mapping[str, Collection[Any]] = {"maxnreg": range(32, 256)}
    kernel_flags = ("launch_pdl", "prefetch", "cudnn", "descriptors", "mma", "wgmma")

    def is_torch_build(self) -> bool:
        return not torch.version.hip

    def probe(self, properties: Any) -> tuple[str, Chip]:
        chip = Chip(properties.multi_processor_count, 32, properties.shared_memory_per_block_optin)
        return f"sm{properties.major}{properties.minor}", chip

    def capabilities(self, arch: str) -> Capabilities:
        sm = int(arch[2:]) if arch.startswith("sm") else 0  # 0 for Triton's interpreter.
        return Capabilities(
            why_no_triton=None if sm >= 80 else f"needs sm80 or newer, and this card is {arch}",
            compute_capability=divmod(sm, 10),
            fp8="e4m3fn" if sm >= 89 else None,
            has_bf16=sm >= 80,
            has_ptx=sm > 0,
            has_cudnn=sm > 0,
            has_mixed_bmm=sm >= 80,
            has_async_copy=True,
            has_narrow_mma=True,
            has_async_mma=sm // 10 in (9, 10),
            has_tma=sm >= 90,
            has_wgmma=sm == 90,
            keeps_subnormals=True,
            scaled_mma=("ptx", r"mma\.sync\S*block_scale") if sm == 120 else None,
            thread_registers=255,
            unit_bandwidth=_UNIT_BANDWIDTHS.get(sm, 11),
            likely_options=(
                (("launch_pdl", True),) * (sm >= 90) + (("prefetch", True),) * (sm > 0),
            ),
        )

    def canonical_arch(self, typed: str) -> str:
        found = re.fullmatch(r"(?:sm|compute)?[_-]?(\d+)\.?(\d)[af]?(?:\+ptx)?", typed)
        return f"sm{found[1]}{found[2]}" if found else typed

    def triton_target(self, arch: str) -> tuple[str, int]:
        return "cuda", int(arch.removeprefix("sm"))
