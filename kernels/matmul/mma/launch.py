"""Lowers a matmul of a few rows to a variant of the `mma` kernel."""

from dataclasses import replace

from accel._calls.matmul import MatmulSpec
from accel._platform.device import Device, capabilities
from accel._tuning.config import Config
from ..launch import Matmul
from .kernel import mma_matmul

# 8 rows are the narrow side of a matrix instruction. With more, each warp would load too much of x.
_TILES = Config(block_m=8, block_n=64, block_k=256, num_warps=4, num_stages=1, programs_per_unit=4)


class MmaMatmul(Matmul):
    """`Matmul` for MXFP4 by bf16. It takes a tuning row's options, but has tiles of its own."""

    @staticmethod
    def can_serve(spec: MatmulSpec, device: Device) -> bool:
        return capabilities(device).has_ptx and spec.busy_rows <= _TILES.block_m

    def __init__(self, spec: MatmulSpec, device: Device, config: Config) -> None:
        super().__init__(spec, device, replace(_TILES, options=config.options))
        self.config, self.kernel = config, replace(self.kernel, function=mma_matmul)
