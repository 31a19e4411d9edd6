"""How often a model recalls a distant five-digit number with each cache. It needs transformers."""

from __future__ import annotations

import random
import statistics
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .caches import UNQUANTISED, load, new_cache, new_parser, tokens_of

_FACT = "\nThe secret number is {0}. Remember it: {0} is the secret number.\n"
_QUESTION = "\nWhat is the secret number? The secret number is"
_LEAD = 64  # Tokens of the text before the fact, since models favour the very first tokens.


@torch.no_grad()
def trial(
    model: Any, document: Tensor, question: Tensor, answer: Tensor, names: list[str]
) -> dict[str, tuple[bool, float]]:
    """For each cache, whether greedy decoding gives `answer`, and that answer's probability."""
    # A first pass reads no cache, so its keys and values serve every format.
    prompt = DynamicCache()
    model(document[None], past_key_values=prompt, logits_to_keep=1)
    results = {}
    for name in names:
        cache = new_cache(name, model.config)
        for index, layer in enumerate(prompt.layers):
            cache.update(layer.keys, layer.values, index)
        ids = torch.cat([question, answer[:-1]])[None]
        logits = model(ids, past_key_values=cache, logits_to_keep=len(answer)).logits[0].float()
        probability = logits.softmax(-1).gather(-1, answer[:, None]).prod()
        results[name] = torch.equal(logits.argmax(-1), answer), float(probability)
    return results


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--distance", type=int, default=4000, help="tokens from fact to question")
    parser.add_argument("--trials", type=int, default=30)
    arguments = parser.parse_args()

    model, tokenizer = load(arguments.model)
    texts = [tokens_of(path, tokenizer, _LEAD + arguments.distance) for path in arguments.text]
    names, numbers = [UNQUANTISED, *arguments.cache], random.Random(0)

    def encoded(words: str) -> list[int]:
        return list(tokenizer(words, add_special_tokens=False).input_ids)

    trials = []
    for index in range(arguments.trials):
        text, number = texts[index % len(texts)], numbers.randrange(10_000, 100_000)
        document = text[:_LEAD] + encoded(_FACT.format(number)) + text[_LEAD:]
        parts = document, encoded(_QUESTION), encoded(f" {number}")
        prompt, question, answer = (torch.tensor(x, device=model.device) for x in parts)
        trials.append(trial(model, prompt, question, answer, names))

    print(f"| cache | recalled, of {len(trials)} | the answer's mean probability |\n|---|---|---|")
    for name in names:
        hits, probabilities = zip(*(results[name] for results in trials), strict=True)
        print(f"| {name} | {sum(hits)} | {statistics.mean(probabilities):.2f} |")


if __name__ == "__main__":
    main()
