"""`--model`, on configs as transformers saves them."""

import pytest

from accel._cli import main

transformers = pytest.importorskip("transformers")


def bench(*arguments):
    return main(["bench", "--device", "cpu", "--keys", "8", *map(str, arguments)])


@pytest.mark.parametrize(
    ("kind", "settings", "shape"),
    [
        ("llama", {"num_key_value_heads": 4, "dtype": "float16"}, "32/4 heads of 128, float16"),
        ("gpt2", {}, "12/12 heads of 64, bfloat16"),
        ("gemma3", {}, "8/4 heads of 256"),
        ("falcon", {}, "71/1 heads of 64"),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 71}, "71/71 heads of 64"),
        ("deepseek_v3", {}, "128/1 heads of 576, bfloat16, V its first 512"),
    ],
)
def test_a_config_gives_the_shape(tmp_path, capsys, kind, settings, shape):
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
    assert bench("--model", tmp_path) == 0
    assert shape in capsys.readouterr().out


def test_a_flag_overrides_the_config(tmp_path, capsys):
    transformers.AutoConfig.for_model("gpt2").save_pretrained(tmp_path)
    assert bench("--model", tmp_path / "config.json", "--kv-heads", 3, "--cache", "int8") == 0
    assert "12/3 heads of 64, bfloat16, int8 cache" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"model_type": "llama", "hid', "cannot read the config"),
        ('{"model_type": "unheard_of"}', "unheard_of"),
        ('{"model_type": "mamba"}', "attention heads"),
        ('{"model_type": "llama", "dtype": "float64"}', "give --dtype"),
    ],
)
def test_a_config_that_gives_no_shape_is_named(tmp_path, capsys, text, cause):
    (tmp_path / "config.json").write_text(text)
    assert bench("--model", tmp_path) == 2
    assert cause in capsys.readouterr().err
