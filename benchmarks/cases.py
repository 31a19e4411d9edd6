"""The decode workloads. Unless named otherwise: bf16, 32 query heads, 8 KV heads of size 128."""

from accel._samples.workload import Workload

SKEWED = (65536,) + (512,) * 63
MIXED = tuple(128 + i * 2654435761 % 8065 for i in range(64))


def even(batch: int, keys: int) -> tuple[int, ...]:
    return (keys,) * batch


CASES = {
    "b1_1k": Workload(even(1, 1024)),
    "b1_8k": Workload(even(1, 8192)),
    "b1_128k": Workload(even(1, 131072)),
    "b16_4k": Workload(even(16, 4096)),
    "b64_4k": Workload(even(64, 4096)),
    "b256_1k": Workload(even(256, 1024)),
    "blog_b256_256": Workload(even(256, 256), 16, 2),
    "blog_b16_4k": Workload(even(16, 4096), 16, 2),
    "blog_b1_64k": Workload(even(1, 65536), 16, 2),
    "mha_b8_4k": Workload(even(8, 4096), 32, 32),
    "mqa_b32_8k": Workload(even(32, 8192), 8, 1),
    "d64_b32_8k": Workload(even(32, 8192), 64, 8, 64),
    "d256_b16_4k": Workload(even(16, 4096), 16, 8, 256),
    "spec4_b16_8k": Workload(even(16, 8192), queries=4),
    "page16_b64_4k": Workload(even(64, 4096), page_size=16),
    "page16_mixed": Workload(MIXED, page_size=16),
    "page16_skew": Workload(SKEWED, page_size=16),
    "page256_skew": Workload(SKEWED, page_size=256),
}
