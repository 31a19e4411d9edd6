"""Intel's GPUs."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from .vendor import Capabilities, Chip, Vendor

# A card's name may be generic, so its PCI device id decides.
_IDS = {
    "pvc": (0x0BD0, *range(0x0BD4, 0x0BDC), 0x0B69, 0x0B6E),
    "bmg": range(0xE202, 0xE224),
    "arc": range(0x5690, 0x56C3),
}
_NAMES = {"pvc": r"GPU Max", "bmg": r"Arc.* B\d", "arc": r"Arc.* A\d"}
_UNIT_BANDWIDTHS = {"pvc": 26, "bmg": 23}
_GRF_MODES = {"small": "128", "large": "256"}  # Their names before Triton 3.6, and from it on.


class Intel(Vendor):
    name = device_type = runtime = "xpu"
    communication_backend = "xccl"
    visibility_variable = "ZE_AFFINITY_MASK"
    graph_class = "XPUGraph"
    has_ipex = True
    has_default_stream = False
    targets: Mapping[str, Chip] = {
        "pvc": Chip(64, 32, 128 << 10),
        "bmg": Chip(20, 32, 128 << 10),
        "arc": Chip(32, 32, 64 << 10),
    }
    compiler_options: Mapping[str, Collection[Any]] = {
        "grf_mode": ("default", "auto", "small", "large", "128", "256")
    }

    def probe(self, properties: Any) -> tuple[str, Chip]:
        device_id = getattr(properties, "device_id", None)
        if device_id is None:  # Torch 2.8 does not report the id.
            found = (arch for arch, name in _NAMES.items() if re.search(name, properties.name))
        else:
            found = (arch for arch, ids in _IDS.items() if device_id in ids)
        arch = next(found, "xe")
        shared_memory = (128 if arch in ("pvc", "bmg") else 64) << 10
        return arch, Chip(properties.gpu_subslice_count, 32, shared_memory)

    def capabilities(self, arch: str) -> Capabilities:
        return Capabilities(
            has_local_barriers=True,  # With Triton before 3.7.1.
            unit_bandwidth=_UNIT_BANDWIDTHS.get(arch, 18),
            likely_options=((("grf_mode", "auto"),), (("grf_mode", "default"),)),
        )

    def spelt_for(self, triton: tuple[int, ...], value: Any) -> Any:
        names = _GRF_MODES if triton >= (3, 6) else {new: old for old, new in _GRF_MODES.items()}
        return names.get(value, value)
