"""Trains a small transformer under DeepSpeed's ZeRO, and compares each loss with plain torch's."""

import copy
import pickle
import sys

import deepspeed
import torch
from torch import nn

import accel
from accel.compat.deepspeed import get_accelerator


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(17, 32), nn.Linear(32, 96), nn.Linear(32, 17)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, tokens, attend):
        x = self.embed(tokens[:, :-1])
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + attend(q, k, v).transpose(1, 2).flatten(2)
        return nn.functional.cross_entropy(self.head(x + self.mlp(x)).mT, tokens[:, 1:])


def check_builders(stock, ours):
    assert isinstance(ours, type(stock))
    assert get_accelerator() is pickle.loads(pickle.dumps(ours)) is ours
    assert ours.get_op_builder("FlashAttentionBuilder") is accel.FlashAttentionBuilder
    assert isinstance(ours.create_op_builder("splitk_attn"), accel.SplitKAttentionBuilder)
    for name in ("CPUAdamBuilder", "NoSuchBuilder"):
        assert ours.get_op_builder(name) is stock.get_op_builder(name)
        assert type(ours.create_op_builder(name)) is type(stock.create_op_builder(name))
        assert type(ours.create_op_builder(op_name=name)) is type(stock.create_op_builder(name))


def train(stage):
    op = deepspeed.accelerator.get_accelerator().create_op_builder("FlashAttentionBuilder").load()
    torch.manual_seed(0)
    model, tokens = Model(), torch.randint(17, (4, 25))
    plain = copy.deepcopy(model)
    optimizers = [torch.optim.Adam(m.parameters(), 1e-2) for m in (model, plain)]
    config = {"train_batch_size": 4, "zero_optimization": {"stage": stage}, "gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizers[0], config=config)
    assert engine.zero_optimization_stage() == stage

    def sdpa(*qkv):
        return nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)

    losses = []
    for _ in range(8):
        loss = engine(tokens, lambda *qkv: op.flash_attn_func_v2(*qkv, 0.0, None, True))
        engine.backward(loss)
        engine.step()
        expected = plain(tokens, sdpa)
        expected.backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        torch.testing.assert_close(loss, expected, atol=1e-3, rtol=0)
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    print(f"stage {stage} agrees")


if __name__ == "__main__":
    stock = deepspeed.accelerator.get_accelerator()
    deepspeed.accelerator.set_accelerator(get_accelerator())
    check_builders(stock, deepspeed.accelerator.get_accelerator())
    # DeepSpeed's shared-memory collectives take two minutes to compile, and gloo's work too.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    for stage in sys.argv[1:]:
        train(int(stage))
