"""quantize_ and load_ on transformers' models, which are small and random, and peft's adapters on them."""

import copy
import json
import runpy
from pathlib import Path

import fusemm
import peft
import pytest
import torch
from fusemm.torch import load_, quantize_
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, ByT5Tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"vocab_size": 384, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {"intermediate_size": 32, "num_key_value_heads": 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
    "llama": LLAMA | {"tie_word_embeddings": True},
    "mixtral": LLAMA | EXPERTS,
    "gemma3_text": LLAMA | {"head_dim": 32},
    "gpt_oss": LLAMA | EXPERTS | {"head_dim": 32},
}
TOKENS = torch.arange(12, device=DEVICE).view(2, 6) * 7


def build(name, **sizes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **SIZES | sizes, **CONFIGS[name], initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.data.normal_(std=0.2)
    return model


def empty_like(folder):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()


def weights_of(model):
    owned = (
        (f"{path}.{name}", x) for path, layer in model.named_modules() for name, x in vars(layer).items()
    )
    return {key: x for key, x in owned if isinstance(x, fusemm.Quantized)}


def quantized_and_decoded(name):
    plain = build(name)
    model = quantize_(copy.deepcopy(plain), "int4", 32, "f16")
    for key, weight in weights_of(model).items():
        plain.get_parameter(key).data = fusemm.dequantize(weight)
    return model, plain


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("name", "count"), [("gpt2", 4), ("llama", 7), ("mixtral", 7), ("gpt_oss", 7)])
def test_a_model_runs_compiles_saves_and_loads(name, count, tmp_path):
    torch.compiler.reset()
    model, plain = quantized_and_decoded(name)
    assert len(weights_of(model)) == count
    with torch.no_grad():
        logits = model(TOKENS).logits
        assert_close(logits, plain(TOKENS).logits)
        assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(TOKENS).logits, logits)
        model.save_pretrained(tmp_path, max_shard_size="40KB")
        assert torch.equal(load_(empty_like(tmp_path), tmp_path, DEVICE)(TOKENS).logits, logits)
    with pytest.raises(RuntimeError, match="mismatched"):  # It must not go on with random weights.
        AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "gpt_oss"])
def test_lora_trains_as_on_the_decoded_weights(name):
    losses = []
    for base in quantized_and_decoded(name):
        torch.manual_seed(1)
        targets = ["c_attn", "c_fc"] if name == "gpt2" else ["q_proj", "v_proj"]
        model = peft.get_peft_model(
            base, peft.LoraConfig(target_modules=targets, fan_in_fan_out=name == "gpt2")
        )
        optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.05)
        for _ in range(3):
            losses.append(model(TOKENS, labels=TOKENS).loss)
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    assert losses[2] < losses[0]
    assert_close(losses[:3], losses[3:])


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_experts_under_autocast_and_without_tokens(name):
    model, plain = (each.model.layers[0].mlp.experts for each in quantized_and_decoded(name))
    routed = torch.randn(12, 64), torch.rand(12, 3).topk(2).indices, torch.rand(12, 2)
    with torch.autocast(DEVICE, torch.bfloat16):
        got = model(*(x.to(DEVICE) for x in routed))
    wanted = plain(*(x.to(DEVICE) for x in routed))
    assert got.dtype == wanted.dtype and 1e-4 < (got - wanted).norm() / wanted.norm() < 2e-2
    assert model(*(x[:0].to(DEVICE) for x in routed)).shape == (0, 64)


def fp8_blocks(weight):
    """The blocks are taller than an expert's gate, so they cannot simply be joined."""
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scale.view(1, 1)}, codes.float() * scale


def nvfp4(weight):
    """Each matrix has a scale of its own."""
    quantized = fusemm.quantize(weight, "e2m1", 16, "ue4m3")
    names = {"data": "", "scales": "_scale", "tensor_scale": "_scale_2"}
    return {names[name]: part for name, part in quantized._parts().items()}, fusemm.dequantize(quantized)


@pytest.mark.parametrize(
    ("pack", "settings"),
    [
        (fp8_blocks, {"compression_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}),
        (nvfp4, {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}),
        (lambda weight: ({"": weight}, weight), {}),
    ],
)
def test_experts_that_are_stored_one_by_one(pack, settings, tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    file, config = tmp_path / "model.safetensors", json.loads((tmp_path / "config.json").read_text())
    values, packed = {key: x.clone() for key, x in load_file(file).items()}, {}
    for key in [key for key in values if "block_sparse_moe.experts." in key]:
        parts, values[key] = pack(values[key])
        packed |= {key + suffix: part for suffix, part in parts.items()}
    save_file(values, tmp_path / "decoded.safetensors")
    (tmp_path / "decoded.safetensors").replace(file)
    with torch.no_grad():
        wanted = AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False).to(DEVICE)(TOKENS).logits

    save_file(values | packed, file)
    (tmp_path / "config.json").write_text(json.dumps(config | settings))
    model = load_(empty_like(tmp_path), tmp_path, DEVICE)
    assert len(weights_of(model)) == (2 if settings else 0)
    assert_close(model(TOKENS).logits, wanted)
    model.save_pretrained(tmp_path / "again")
    assert_close(load_(empty_like(tmp_path / "again"), tmp_path / "again", DEVICE)(TOKENS).logits, wanted)

    save_file({key: x for key, x in (values | packed).items() if ".experts.2.w3" not in key}, file)
    with pytest.raises(fusemm.InvalidArgument, match=r"gate_up_proj' has 4 experts.*number 2"):
        load_(model, tmp_path)


@pytest.mark.parametrize("name", ["modelopt", "modelopt_fp8"])
def test_a_whole_export_of_modelopt(name):
    folder = Path(__file__).parents[1] / "python" / "data" / "checkpoints" / name
    model = load_(empty_like(folder), folder, DEVICE)
    key = "model.layers.0.mlp.experts.down_proj"
    stored = fusemm.load_checkpoint(folder, DEVICE)[key]
    assert torch.equal(fusemm.dequantize(weights_of(model)[key]), fusemm.dequantize(stored).mT)
    assert model(TOKENS % 4).logits.isfinite().all()


def test_buffers_are_computed_and_parameters_are_left(tmp_path):
    model = build("gemma3_text")
    table, wanted = model.model.embed_tokens, model(TOKENS).logits
    table.embed_scale = table.embed_scale.to("meta")
    for buffer in model.model.rotary_emb.buffers():
        buffer.zero_()  # As to_empty may leave it.
    save_file({"model.norm.weight": model.model.norm.weight.data}, tmp_path / "model.safetensors")
    with torch.device("meta"):
        load_(model, tmp_path, DEVICE, strict=False)
    assert_close(model(TOKENS).logits, wanted)


def test_the_example(tmp_path, monkeypatch, capsys):
    # Wide enough for the sizes to differ as printed, in 16 bits too.
    build("gpt2", hidden_size=256).save_pretrained(tmp_path)
    ByT5Tokenizer().save_pretrained(tmp_path)
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    monkeypatch.setattr("sys.argv", ["generate.py", str(tmp_path), "--tokens", "2"])
    runpy.run_path(str(examples / "generate.py"), run_name="__main__")
    original, int8, int4 = (
        [*map(float, row.split()[1:])] for row in capsys.readouterr().out.splitlines()[-3:]
    )
    assert original[0] > int8[0] > int4[0] and original[-1] == 0 < int8[-1] < int4[-1]

    for wrong, cause in {"int4": "is not such as", "int5:row": "int5"}.items():
        monkeypatch.setattr("sys.argv", ["generate.py", str(tmp_path), "--format", wrong])
        with pytest.raises(SystemExit):
            runpy.run_path(str(examples / "generate.py"), run_name="__main__")
        assert cause in capsys.readouterr().err
