"""transformers models with MXFP weights give the logits of the same weights dequantised."""

import copy
import json
import shutil

import pytest
import torch

import accel
from tests.support.harness import DEVICE, ROOT, assert_matches, ints
from tests.support.tiny_models import DECODER, assert_same, generate, tiny, tokens, transformers

# isort: split
from safetensors.torch import load_file, save_file

from accel.compat.transformers import load_mx, quantize_model
from accel.compat.transformers._weights.sites import converted

FIXTURE = ROOT / "tests/fixtures/mx-model-v1"
EXPERTS = "model.layers.1.mlp.experts"


def fresh(kind):
    """A copy that a test may change, with biases that are not 0."""
    if kind in ("mixtral", "gpt2", "nemotron_h"):
        sizes = DECODER | {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": None}
        if kind == "nemotron_h":  # Its experts have no gate.
            sizes |= {"layers_block_type": ["moe", "moe"], "moe_intermediate_size": 64}
            sizes |= {"moe_shared_expert_intermediate_size": 32}
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    else:
        model = copy.deepcopy(tiny(kind, "eager"))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


@torch.no_grad()
def dequantized(original, model):
    """`original`, with the values of the weights that `model` has converted."""
    for name, module in converted(model).items():
        parent, _, attribute = name.rpartition(".")
        holder = original.get_submodule(parent)
        target, values = getattr(holder, attribute), module.weight.dequantize()
        is_transposed = getattr(holder, "is_transposed", type(target).__name__ == "Conv1D")
        getattr(target, "weight", target).copy_(values.mT if is_transposed else values)
    return original


@torch.no_grad()
def logits(model, ids):
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(ids, use_cache=False, **decoder).logits


def edit(folder, tensors=lambda state: None, config=lambda fields: None):
    state = load_file(folder / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text())
    tensors(state), config(fields)
    state = {name: x.clone() for name, x in state.items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(fields))


@pytest.fixture
def gpt_oss(tmp_path):
    """A random gpt-oss in the released checkpoint's layout, written without accel."""
    config = copy.deepcopy(tiny("gpt_oss", "eager").config)
    config.update({"num_local_experts": 4, "hidden_size": 64, "intermediate_size": 96})
    transformers.GptOssForCausalLM(config).bfloat16().save_pretrained(tmp_path)

    def pack(state):
        for name in [name for name in state if name.endswith("_proj")]:
            experts, k, n = state.pop(name).shape
            state[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16)).byte()
            state[f"{name}_scales"] = torch.randint(120, 124, (experts, n, k // 32)).byte()
            state[f"{name}_bias"].normal_()

    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    method = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    edit(tmp_path, pack, lambda fields: fields.update(quantization_config=method))
    return tmp_path


def expanded(folder):
    """transformers' own dequantised model, in fp32."""
    option = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=option, experts_implementation="eager"
    )
    return model.to(DEVICE, torch.float32)


def test_gpt_oss_gives_the_logits_and_tokens_of_the_dequantised_model(gpt_oss, monkeypatch):
    expected, ids = expanded(gpt_oss), tokens(9)
    monkeypatch.setattr("accel._quant.mx.decode", None)  # Loading must not expand the weights.
    model = load_mx(gpt_oss, dtype=torch.float32, attn_implementation="accel").to(DEVICE)
    monkeypatch.undo()
    held = [x for name, x in model.state_dict().items() if ".experts." in name and x.dim() > 2]
    assert sum(x.nbytes for x in held) == 2 * 4 * 3 * 64 * 96 * 17 // 32
    assert_same(logits(model, ids), logits(expected, ids))
    assert torch.equal(*(generate(x, ids, torch.ones_like(ids)) for x in (model, expected)))

    model.save_pretrained(gpt_oss / "again")
    again = load_mx(gpt_oss / "again", attn_implementation="accel").to(DEVICE)
    assert torch.equal(logits(again, ids), logits(model, ids))


def test_gpt_oss_experts_in_bf16_eager_and_compiled(gpt_oss):
    own, theirs = (x.get_submodule(EXPERTS) for x in (load_mx(gpt_oss), expanded(gpt_oss)))
    x, weights = (torch.rand(3, n, device=DEVICE).bfloat16() for n in (64, 2))
    choices = ints([[3, 0], [0, 1], [3, 4]], torch.int64)  # Expert 4 is on another device.
    with torch.no_grad():
        expected = theirs(x.float(), choices.clamp(max=3), weights.float() * (choices < 4))
        for run in (own.to(DEVICE), torch.compile(own, backend="aot_eager", fullgraph=True)):
            out = run(x, choices, weights)
            assert out.dtype == torch.bfloat16
            assert_matches(out, expected)


@pytest.mark.parametrize("part", ["blocks", "scales"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: None, "the checkpoint lacks"),
        (lambda x: x.float(), "the checkpoint lacks this tensor, or it is not uint8"),
        (lambda x: x[:, 1:], r"expected shape \[4, 64, 3"),
    ],
)
def test_missing_or_misshapen_codes_are_refused_by_name(gpt_oss, part, change, message):
    def spoil(state):
        if (spoilt := change(state.pop(name := f"{EXPERTS}.down_proj_{part}"))) is not None:
            state[name] = spoilt

    edit(gpt_oss, spoil)
    with pytest.raises(ValueError, match=f"{EXPERTS}.down_proj.{part}: {message}"):
        load_mx(gpt_oss, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("kind", "format", "count"),
    [
        ("llama", "mxfp4", 14),
        ("gpt_oss", "mxfp8", 12),
        ("mixtral", "mxfp4", 12),
        ("nemotron_h", "mxfp8", 8),
        ("gpt2", "mxfp4", 8),
        ("t5", "mxfp8", 28),
    ],
)
def test_a_converted_model_is_saved_and_loaded(tmp_path, kind, format, count):
    original, ids = fresh(kind), tokens(5)
    model = quantize_model(copy.deepcopy(original), format)
    assert [x.format for x in converted(model).values()] == [format] * count
    found = logits(model, ids)
    assert not torch.equal(found, logits(original, ids))
    assert_same(found, logits(dequantized(original, model), ids))

    model.save_pretrained(tmp_path, max_shard_size="20KB")
    attention = model.config._attn_implementation
    loaded, report = type(model).from_pretrained(
        tmp_path, attn_implementation=attention, output_loading_info=True
    )
    assert not any(report.values())
    assert torch.equal(logits(loaded.to(DEVICE), ids), found)
    assert_same(logits(model.type(torch.float32), ids), found)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])  # Gemma's head is tied to its embedding.
def test_layers_that_were_swapped_by_hand_are_saved_and_loaded(tmp_path, kind):
    model, ids = fresh(kind), tokens(5)
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            format = "mxfp8" if "attn" in name else "mxfp4"
            model.set_submodule(name, accel.MXLinear.from_linear(module, format))
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, attn_implementation="eager").to(DEVICE)
    assert torch.equal(logits(loaded, ids), logits(model, ids))
    body = load_mx(tmp_path, transformers.AutoModel)
    assert len(converted(body)) == 14


def test_lora_trains_as_on_the_dequantised_model(tmp_path):
    peft = pytest.importorskip("peft")
    original, ids = fresh("gpt_oss"), tokens(6)
    quantize_model(copy.deepcopy(original)).save_pretrained(tmp_path / "base")
    base, trained = load_mx(tmp_path / "base").to(DEVICE), []
    for model in (dequantized(original, base), base):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
        optimizer, before = torch.optim.SGD(model.parameters(), 0.01), logits(model, ids)
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        trained.append(logits(model, ids))
        assert (trained[-1] - before).abs().max() > 0.01
    assert_same(*trained)

    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load_mx(tmp_path / "base"), tmp_path / "adapter")
    assert_same(logits(again.to(DEVICE), ids), trained[1])


def test_what_is_left_unquantised():
    model = quantize_model(fresh("mixtral"), skip=["self_attn", "layers.0"])
    assert set(converted(model)) == {f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"}
    assert logits(model, tokens(3)).isfinite().all()
    assert not converted(quantize_model(fresh("mixtral"), skip=["self_attn", "down_proj"]))
    plain = torch.nn.Sequential(torch.nn.Linear(32, 40), torch.nn.Linear(40, 8))
    with pytest.warns(UserWarning, match="such as 1, stay unquantised"):
        assert list(converted(quantize_model(plain))) == ["0"]


def test_a_refused_conversion_changes_nothing():
    model = fresh("llama")
    model.model.layers[1].mlp.down_proj.to("meta")
    for options, error, message in [
        ({"format": "int4"}, ValueError, "format"),
        ({"skip": "mlp"}, TypeError, "skip: expected a list"),
        ({"skip": ["mpl"]}, ValueError, "skip: .* got 'mpl'"),
        ({}, ValueError, "layers.1.mlp.down_proj: expected weights in memory"),
    ]:
        with pytest.raises(error, match=message):
            quantize_model(model, **options)
    assert not converted(model)


def test_a_model_with_another_quantiser_is_not_saved(tmp_path):
    model = quantize_model(fresh("llama"))
    model.hf_quantizer = object()
    with pytest.raises(ValueError, match="mixes MXFP with another quantiser"):
        model.save_pretrained(tmp_path)


def test_version_1_opens_whole():
    expected = load_file(FIXTURE / "expected.safetensors", str(DEVICE))
    model = load_mx(FIXTURE).to(DEVICE)
    assert {x.format for x in converted(model).values()} == {"mxfp4", "mxfp8"}
    assert_same(logits(model, expected["ids"]), expected["logits"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "expected saved version 1, got 2"),
        ({"modules": None}, "expected a dict as modules"),
        ({"modules": {"lm_head": "mxfp6"}}, "format: expected"),
        ({"modules": {"tower.fc": "mxfp4"}}, "none of the checkpoint's quantised modules"),
        ({"quant_method": "gptq"}, "whose quant_method is 'gptq'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, change, message):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    edit(tmp_path, config=lambda fields: fields["quantization_config"].update(change))
    with pytest.raises(ValueError, match=message):
        load_mx(tmp_path)


def test_without_accel_a_saved_model_is_refused_and_not_drawn_afresh(tmp_path):
    quantize_model(fresh("llama")).save_pretrained(tmp_path)
    edit(tmp_path, config=lambda fields: fields["quantization_config"].update(quant_method="new"))
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
