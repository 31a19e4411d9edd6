"""The attention backends, in order of preference."""

from accel.op_builder.dispatch import Dispatcher
from accel.op_builder.ipex_backend import IpexBackend
from accel.op_builder.torch_backends import ReferenceBackend, SdpaBackend
from accel.op_builder.triton_backend import TritonBackend

TRITON, IPEX, SDPA, REFERENCE = TritonBackend(), IpexBackend(), SdpaBackend(), ReferenceBackend()
ATTENTION = Dispatcher([TRITON, IPEX, SDPA, REFERENCE])
