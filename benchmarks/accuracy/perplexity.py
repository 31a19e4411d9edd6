"""A model's perplexity with each cache, and the cache's size. It needs transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import accel
from .caches import UNQUANTISED, load, new_cache, new_parser, tokens_of


@torch.no_grad()
def decode(model: Any, ids: Tensor, cache: Any, step: int) -> tuple[Tensor, Tensor]:
    """Each row's perplexity, and the top token at each position.

    The first pass attends to unquantised keys, so that pass is given only one token.
    """
    inputs, targets = (
        [x[:, :1], *x[:, 1:].split(step, 1)] for x in (ids[:, :-1], ids[:, 1:])
    )  # fmt: skip
    losses, tops = [], []
    for piece, target in zip(inputs, targets, strict=True):
        logits = model(piece, past_key_values=cache).logits.float()
        losses.append(cross_entropy(logits.mT, target, reduction="none"))
        tops.append(logits.argmax(-1))
    return torch.cat(losses, 1).mean(1).exp(), torch.cat(tops, 1)


def bytes_held(x: Any) -> int:
    """The storage of every tensor that `x` holds, unused slots included."""
    if isinstance(x, Tensor):
        return x.untyped_storage().nbytes()
    if isinstance(x, accel.QuantizedKV):
        return bytes_held([x.data, x.scales])
    if isinstance(x, list | tuple):
        return sum(map(bytes_held, x))
    members = x if isinstance(x, dict) else getattr(x, "__dict__", {})
    return sum(map(bytes_held, members.values()))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="from each text")
    parser.add_argument("--step", type=int, default=8, help="the tokens in each pass")
    arguments = parser.parse_args()

    model, tokenizer = load(arguments.model)
    rows = [tokens_of(path, tokenizer, arguments.tokens + 1) for path in arguments.text]
    ids = torch.tensor(rows, device=model.device)

    def measure(name: str) -> tuple[Tensor, Tensor, int]:
        cache = new_cache(name, model.config)
        return *decode(model, ids, cache, arguments.step), bytes_held(cache)

    def report(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    report("cache", "bytes", *(path.stem for path in arguments.text), "same top token")
    print("|---" * (len(rows) + 3) + "|")
    exact, exact_tops, exact_bytes = measure(UNQUANTISED)
    report(UNQUANTISED, "100%", *(f"{x:.2f}" for x in exact), "100%")
    for name in arguments.cache:
        found, tops, size = measure(name)
        changes = (f"{x:+.1%}" for x in found / exact - 1)
        agreement = (tops == exact_tops).float().mean()
        report(name, f"{size / exact_bytes:.1%}", *changes, f"{agreement:.1%}")


if __name__ == "__main__":
    main()
