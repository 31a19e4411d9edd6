"""The accelerator for torch's "toy" devices."""

from __future__ import annotations

import accel
from . import toy_runtime  # noqa: F401  The import adds the device type to torch.


class ToyAccelerator(accel.Accelerator):
    def describe(self, device_index: int | None = None) -> accel.Device:
        return accel.Device(vendor="toy", arch="toy1", name="Toy NPU")

    def visible_devices_envs(self) -> list[str]:
        return ["TOY_VISIBLE_DEVICES"]
