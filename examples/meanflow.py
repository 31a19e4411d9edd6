"""Trains a tiny MeanFlow transformer twice, with accel's attention and with plain attention.

MeanFlow (Geng et al., 2025) regresses an average velocity u(z, r, t) on a target that holds u's own
derivative along the flow. So each step needs a forward derivative through attention, and then a
gradient through the primal. Run it with `python -m examples.meanflow`.
"""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

import accel

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

TOKENS, HEADS, HEAD_DIM = 32, 2, 16
WIDTH = HEADS * HEAD_DIM


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    weights = (torch.einsum("bihd,bjhd->bhij", q, k) * HEAD_DIM**-0.5).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v)


class Velocity(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend, self.positions = attend, nn.Parameter(torch.randn(TOKENS, WIDTH) / 4)
        self.embed, self.qkv = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.SiLU(), nn.Linear(4 * WIDTH, 2))

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        times = torch.cat([t, t - r], -1).expand(-1, TOKENS, -1)
        x = self.embed(torch.cat([z, times], -1)) + self.positions
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).unbind(2)
        velocity: Tensor = self.head(x + self.attend(q, k, v).flatten(2))
        return velocity


def circles(batch: int) -> Tensor:
    """Ordered points on unit circles. Finding a circle's random centre requires attention."""
    angle = torch.linspace(0, 2 * torch.pi, TOKENS + 1)[:-1]
    return torch.stack([angle.cos(), angle.sin()], -1) + torch.randn(batch, 1, 2)


def meanflow_loss(model: Velocity, x: Tensor) -> Tensor:
    r, t = torch.rand(2, len(x), 1, 1).sort(0).values
    r = torch.where(torch.rand_like(r) < 0.75, t, r)  # Mostly plain flow matching, as in the paper.
    flow = torch.randn_like(x) - x
    u, du_dt, *_ = torch.func.jvp(model, (x + t * flow, r, t), (flow, r * 0, torch.ones_like(t)))
    return nn.functional.mse_loss(u, (flow - (t - r) * du_dt).detach())


def train(attend: Attend, steps: int, batch: int) -> list[float]:
    torch.manual_seed(0)
    with torch.device(accel.get_accelerator().device()):
        model, losses = Velocity(attend), []
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(steps):
            loss = meanflow_loss(model, circles(batch))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--backend", help="accel's backend (default: chosen by accel)")
    arguments = parser.parse_args()
    attentions = functools.partial(accel.attention, backend=arguments.backend), plain_attention
    ours, plain = (train(attend, arguments.steps, arguments.batch) for attend in attentions)
    print("step   accel   plain")
    for step in range(0, arguments.steps, max(1, arguments.steps // 10)):
        print(f"{step:4}  {ours[step]:.4f}  {plain[step]:.4f}")
    gap = max(abs(a - b) / b for a, b in zip(ours, plain, strict=True))
    print(f"largest relative difference: {gap:.1e}")
    return int(not gap < 1e-2)


if __name__ == "__main__":
    sys.exit(main())
