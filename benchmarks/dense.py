"""The forward pass of dense self-attention beside cuDNN's: python -m benchmarks.dense."""

import functools

import torch

import accel
from benchmarks.turns import graphs_in_turns

DEVICE = torch.device("cuda", 0)
_HEADS = 16
_SHAPES = (64, 256), (16, 1024), (4, 4096), (1, 16384)


def speed_against_cudnn(batch: int, length: int, dim: int, causal: bool) -> float:
    shape = batch, length, _HEADS, dim
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for _ in "qkv")
    ours = functools.partial(accel.attention, q, k, v, causal=causal, backend="triton")
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    fused = torch.ops.aten._scaled_dot_product_cudnn_attention
    cudnn = functools.partial(fused, *heads_first, None, False, 0.0, causal)
    torch.testing.assert_close(ours(), cudnn()[0].transpose(1, 2), atol=2e-2, rtol=2e-2)

    times = graphs_in_turns({"accel": [ours], "cuDNN": [cudnn]}, DEVICE)
    return times["cuDNN"] / times["accel"]


def main() -> None:
    print(torch.cuda.get_device_name(DEVICE))
    print(f"| head size | {' | '.join(f'{b} x {n}' for b, n in _SHAPES)} |")
    print("|---" * (len(_SHAPES) + 1) + "|")
    for causal in (True, False):
        for dim in (64, 128, 256):
            cells = (f"{speed_against_cudnn(*shape, dim, causal):.2f}x" for shape in _SHAPES)
            print(f"| {dim}{', causal' * causal} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
