"""The public function, as an op that `torch.compile` treats as it treats torch's own."""

import torch
from torch import Tensor

from ._routing import ATEN_SDPA, TRANSFORMS_KEY, route

# Bound now, because a program may later replace the name in torch.nn.functional with ours.
_TORCH_FUNCTION = torch._C._nn.scaled_dot_product_attention
_PLAIN = (Tensor, torch.nn.Parameter)

_library = torch.library.Library("accel", "FRAGMENT")
_library.define("routed_" + str(ATEN_SDPA._schema).removeprefix("aten::"))
for _key in ("CompositeImplicitAutograd", TRANSFORMS_KEY):
    _library.impl("routed_scaled_dot_product_attention", route, _key)
_routed = torch.ops.accel.routed_scaled_dot_product_attention.default


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """torch's function of the same name, which here also has a forward-mode derivative."""
    tensors = [query, key, value] + ([] if attn_mask is None else [attn_mask])
    # A subclass, such as torch's CausalBias, recognises only torch's own function.
    is_plain = all(type(x) in _PLAIN and not x.is_nested for x in tensors)
    out: Tensor = (_routed if is_plain else _TORCH_FUNCTION)(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return out
