"""An engine's steps. Unless named otherwise: bf16, 32 query heads, 8 KV heads of size 128."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from benchmarks.cases import MIXED

PAGE = 16
_FP8 = torch.float8_e4m3fn

Sequences = tuple[tuple[int, int], ...]
"""The queries and the keys of each sequence."""


@dataclass(frozen=True)
class Step:
    sequences: Sequences
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    window: int = 0
    cache_dtype: torch.dtype = torch.bfloat16
    shared_keys: int = 0
    """The leading keys whose pages all sequences share."""

    @property
    def is_latent(self) -> bool:
        return self.dim == 576


def decodes(lens: Iterable[int], queries: int = 1) -> Sequences:
    return tuple((queries, n) for n in lens)


STEPS = {
    "decode_b1_2k": Step(decodes([2048])),
    "decode_b8_4k": Step(decodes([4096] * 8)),
    "decode_mixed": Step(decodes(MIXED)),
    "decode_b256_600": Step(decodes(200 + i * 37 % 800 for i in range(256))),
    "spec4_mixed": Step(decodes(MIXED, 4)),
    "window128_d64": Step(decodes(MIXED), 64, 8, 64, window=128),
    "fp8_decode_mixed": Step(decodes(MIXED), cache_dtype=_FP8),
    "chunk256_and_long_decode": Step((*decodes([65536] * 2 + [512] * 30), (256, 256))),
    "chunk512_and_decode": Step((*decodes(MIXED), (512, 4096))),
    "chunk2k_and_decode": Step((*decodes(MIXED), (2048, 8192))),
    "prompts_8x1k": Step(((1024, 1024),) * 8),
    "prompt_8k": Step(((8192, 8192),)),
    "chunk2k_of_32k": Step(((2048, 32768),)),
    "d256_prompts": Step(((2048, 2048),) * 4, 16, 8, 256),
    "fp8_chunk2k_of_32k": Step(((2048, 32768),), cache_dtype=_FP8),
    "shared16k_b64": Step(decodes([16384 + 256] * 64), shared_keys=16384),
    "mla128_b32_4k": Step(decodes([4096] * 32), 128, 1, 576),
}

_PROMPTS = tuple((n, n) for n in (37, 1500, 211, 3001, 77, 905, 2222, 450))
_CHUNKS = (*decodes(MIXED[:29]), (777, 5003), (333, 333), (95, 12001))
_HEADS = {"mha": (16, 16), "3to1": (24, 8), "4to1": (32, 8), "7to1": (28, 4), "16to1": (64, 4)}
SWEEP = {
    **{f"ragged_prompts_{name}": Step(_PROMPTS, *heads) for name, heads in _HEADS.items()},
    **{f"ragged_mixed_{name}": Step(_CHUNKS, *heads) for name, heads in _HEADS.items()},
    "ragged_prompts_d64": Step(_PROMPTS, 64, 8, 64),
    "ragged_mixed_d64": Step(_CHUNKS, 64, 8, 64),
    "ragged_mixed_d256": Step(_CHUNKS, 16, 8, 256),
    "ragged_mixed_window1k": Step(_CHUNKS, window=1024),
    "ragged_mixed_fp8": Step(_CHUNKS, cache_dtype=_FP8),
    "chunk100_of_64k": Step(((100, 65536),)),
    "chunk40_and_b256": Step((*decodes(200 + i * 37 % 800 for i in range(256)), (40, 900))),
    "prompt_300": Step(((300, 300),)),
    "mla64_b32_4k": Step(decodes([4096] * 32), 64, 1, 576),
    "mla64_spec2": Step(decodes([4096] * 32, 2), 64, 1, 576),
    "mla128_ragged": Step(decodes(MIXED), 128, 1, 576),
    "mla128_spec2": Step(decodes([4096] * 32, 2), 128, 1, 576),
}
