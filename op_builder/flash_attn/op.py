"""The attention op, with the call that DeepSpeed makes."""

from torch import Tensor

from accel._common.checks import FLOATS, check_shape, check_tensor
from ..attention.op import AttentionOp


class FlashAttentionOp(AttentionOp):
    # Megatron-DeepSpeed would prefer an attribute named flash_attn_func, so there must be none.
    def flash_attn_func_v2(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """DeepSpeed's call: tensors are `[B, H, S, D]`, and a causal mask is aligned top left."""
        for name, x in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, x, FLOATS, q)
            check_shape(name, x, ("batch", None), ("heads", None), ("tokens", None), ("dim", None))
        options = {
            "dropout_p": dropout_p,
            "scale": softmax_scale,
            "causal": is_causal,
            "align": "top_left",
        }
        out: Tensor = self._attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options)
        return out.transpose(1, 2)
