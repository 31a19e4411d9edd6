"""A vLLM platform that runs PyPI's wheel, which is built for CUDA, on a CPU."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from . import runner_ops


class HostPlatform(CpuPlatform):  # type: ignore[misc]
    @classmethod
    def get_cpu_architecture(cls) -> Any:
        return CpuArchEnum.OTHER  # On x86, vLLM insists on triton-cpu.

    @classmethod
    def import_kernels(cls) -> None:
        runner_ops.install()

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        """Checks and takes the user's choice, as a GPU's platform does and the CPU's does not."""
        configuration = attn_selector_config._asdict() | {"device_capability": None}
        if reasons := selected_backend.get_class().validate_configuration(**configuration):
            raise ValueError(f"{selected_backend} is not valid here: {reasons}")
        return str(selected_backend.get_path())
