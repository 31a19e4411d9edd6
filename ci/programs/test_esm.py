"""ESM C's layers pack proteins with `bert_padding`, rotate in place, and attend to packed qkv."""

import importlib

import torch

from .support import DEVICE, assert_near, plain, served, sharpened


@torch.no_grad()
def test_a_padded_batch_of_proteins() -> None:
    stack = importlib.import_module("esm.layers.transformer_stack").TransformerStack
    padding = importlib.import_module("flash_attn.bert_padding")
    reference, model = (
        sharpened(stack(64, 2, None, 2, n_layers_geom=0, use_flash_attn=is_flash), "q_ln")
        for is_flash in (False, True)
    )
    model.load_state_dict(reference.state_dict())
    x = torch.randn(3, 17, 64, device=DEVICE)
    kept = torch.arange(17, device=DEVICE) < torch.tensor([[17], [1], [9]], device=DEVICE)

    with plain():
        expected = reference(x, kept)[0] * kept[..., None]
    tokens, indices, *_ = padding.unpad_input(x, kept)
    with served(2):
        assert_near(padding.pad_input(model(tokens, kept)[0], indices, 3, 17), expected)
