"""What the layers of one cache group share in a step: its layout, and its shared prefixes."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from ._prefixes import Prefixes


@dataclasses.dataclass
class AccelMetadata:
    """vLLM's wrappers of a backend read these fields by name, and add others."""

    num_actual_tokens: int
    query_start_loc: Tensor
    max_query_len: int
    seq_lens: Tensor
    block_table: Tensor
    causal: bool
    prefixes: Tensor | None


class AccelMetadataBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    # The kernels divide their work on the device, so one graph replays any lengths.
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[x] for x in layer_names]
        can_share = (
            vllm_config.cache_config.enable_prefix_caching
            and not envs.VLLM_BATCH_INVARIANT
            # A microbatch's builder sees only some steps, so its prefixes could go stale.
            and not vllm_config.parallel_config.use_ubatching
            and any(x.impl.can_share_prefixes and not x.is_draft_layer for x in layers)
        )
        most = vllm_config.scheduler_config.max_num_seqs
        self._prefixes = Prefixes(most, kv_cache_spec.block_size, device) if can_share else None
        # A drafter's fused graph replays without `build`, which would leave prefixes stale.
        self.supports_draft_decode_metadata_update = not can_share

    def update_draft_decode_metadata(self, metadata: AccelMetadata) -> None:
        """Without prefixes, the metadata holds only tensors that vLLM itself updates in place."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> AccelMetadata:
        step = common_attn_metadata
        return _metadata(step, self._prefixes.of(step) if self._prefixes else None)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> AccelMetadata:
        """A graph always takes prefixes, since some of the steps that replay it will have them."""
        step = common_attn_metadata
        prefixes = self._prefixes.for_graph(len(step.seq_lens)) if self._prefixes else None
        return _metadata(step, prefixes)


def _metadata(step: Any, prefixes: Tensor | None) -> AccelMetadata:
    if isinstance(step.causal, Tensor):
        raise NotImplementedError("the ACCEL backend needs one value of causal for a batch")
    return AccelMetadata(
        step.num_actual_tokens, step.query_start_loc, step.max_query_len, step.seq_lens,
        step.block_table_tensor, step.causal, prefixes,
    )  # fmt: skip
