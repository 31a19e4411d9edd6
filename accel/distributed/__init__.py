"""Attention over keys that are sharded across the ranks of a `torch.distributed` group.

Every rank of the group must make the same calls, in the same order.
"""

from ._collectives import init_process_group
from ._context import attention
from ._decode import decode_attention

__all__ = ["attention", "decode_attention", "init_process_group"]
