"""quantize_, load_, and a Quantized as an input of compiled graphs. tests/models has transformers' models."""

import copy
import gc
import json
import weakref

import fusemm
import pytest
import torch
import torch.nn.functional as F
from fusemm.torch import QuantizedLayer, load_, quantize_
from harness import needs_gpu
from safetensors.torch import load_file, save_file
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8, bias=False)).to(device)


def decoded(model, x):
    """What `mlp` should give, from the values of its weights."""
    first, second = (fusemm.dequantize(model[at].weight).to(x.dtype) for at in (0, 2))
    return F.linear(F.linear(x, first, model[0].bias.to(x.dtype)).relu(), second)


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, QuantizedLayer)]


def write(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@on_each_device
def test_layers_stay_the_same_objects_and_pass_gradients(device, capsys):
    model, x, seen = mlp(device), torch.randn(5, 64, device=device, requires_grad=True), []
    first, plain = model[0], weakref.ref(model[0].weight)
    first.register_forward_hook(lambda *_: seen.append(1))
    assert quantize_(model, "int4", 32) is model and "100" in capsys.readouterr().err
    assert model[0] is first and isinstance(first, nn.Linear) and plain() is None
    got, wanted = model(x), decoded(model, x)
    assert seen == [1]
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, first.bias)) for y in (got, wanted)))


def test_layers_that_cannot_be_quantized_are_left():
    class Doubled(nn.Linear):
        def forward(self, x):
            return x @ (2 * self.weight).T

    names = ["tied", "skipped", "normed", "plain"]
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names})
    model.update({"own": Doubled(8, 8), "table": nn.Embedding(8, 8), "again": model.plain})
    model.tied.weight = model.table.weight
    nn.utils.parametrizations.weight_norm(model.normed)
    assert quantized_names(quantize_(model, "int8", "row", skip="skip*")) == ["plain"]
    assert quantized_names(quantize_(model, "int4", "row")) == ["skipped", "plain"]
    assert model.again.weight.type == "int8"
    with pytest.raises(fusemm.InvalidArgument, match="no layer to quantize"):
        quantize_(model, "int4", "row")


def test_an_encoder_layer_leaves_its_fast_path():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 3, 16)
    model = quantize_(copy.deepcopy(layer), "int4", "row")
    assert quantized_names(model) == ["linear1", "linear2"]
    with torch.no_grad():
        for name in quantized_names(model):
            layer.get_submodule(name).weight.copy_(fusemm.dequantize(model.get_submodule(name).weight))
        torch.testing.assert_close(model(x), layer(x))


def test_a_failure_changes_nothing():
    model = mlp()
    model[2].weight.data[0, 0] = 1e30
    for error, arguments in {
        "'2.weight': tensor holds a magnitude": {"scale_dtype": "f16"},
        "skip has 'lm_head'": {"skip": ["lm_head"]},
        "precision": {"precision": "low"},
    }.items():
        with pytest.raises(fusemm.Error, match=error):
            quantize_(model, "int8", "row", **arguments)
    assert quantized_names(model) == []
    with pytest.raises(fusemm.InvalidArgument, match="meta device"):
        quantize_(mlp("meta"), "int8", "row")


@on_each_device
@pytest.mark.parametrize("form", [("int4", 32, "f16"), ("e2m1", 16, "ue4m3"), ("e4m3", (16, 32), "ue8m0")])
def test_a_model_saves_copies_and_moves(device, form, tmp_path):
    model, x = quantize_(mlp(device), *form), torch.randn(5, 64, device=device)
    write(tmp_path, model.state_dict())
    restored = quantize_(mlp(device), "int8", "row")
    restored.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.save(model, tmp_path / "whole")
    on_host = torch.load(tmp_path / "whole", map_location="cpu", weights_only=False)
    assert on_host[0].weight.device == "cpu"
    for other in (restored, on_host.to(device), copy.deepcopy(model), load_(mlp("meta"), tmp_path, device)):
        assert other[0].weight.type == form[0] and torch.equal(other(x), model(x))


def test_zero_points_and_an_order_of_columns_are_saved(tmp_path):
    codes, points = (torch.randint(-8, 8, shape, dtype=torch.int8) for shape in ((32, 64), (32, 2)))
    parts = codes, torch.rand(32, 2).half(), "int8", 32, (32, 64), torch.float32, points
    model, restored = (quantize_(mlp(), "int8", "row") for _ in range(2))
    model[0].weight = weight = fusemm.Quantized(*parts, column_order=torch.randperm(64))
    write(tmp_path, model.state_dict())
    restored.load_state_dict(model.state_dict())
    for other in (restored[0].weight, fusemm.load_checkpoint(tmp_path)["0.weight"]):
        assert other.nbytes == weight.nbytes
        assert torch.equal(fusemm.dequantize(other), fusemm.dequantize(weight))


@pytest.mark.parametrize("inputs", [16, 32])
def test_a_weight_that_is_grouped_by_outputs_is_saved(inputs, tmp_path):
    layer, restored = (quantize_(nn.Linear(inputs, 16), "int8", "row") for _ in range(2))
    layer.weight, x = fusemm.quantize(torch.randn(inputs, 16), "int4", 8).mT, torch.randn(5, inputs)
    write(tmp_path, layer.state_dict())
    restored.load_state_dict(layer.state_dict())
    assert fusemm.Checkpoint(tmp_path).shape("weight") == (16, inputs)
    for other in (restored, load_(nn.Linear(inputs, 16), tmp_path)):
        assert torch.equal(other(x), layer(x))


def test_a_state_dict_holds_the_documented_parts():
    layer = nn.Linear(4, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, -2, 7, 0]])
    entries = quantize_(layer, "int4", "row").state_dict()
    assert json.loads(bytes(entries.pop("weight"))) == {
        "version": 1,
        "type": "int4",
        "block": "row",
        "scale_dtype": "f32",
        "shape": [1, 4],
        "dtype": "f32",
        "transposed": False,
        "parts": ["data", "scales"],
    }
    assert {key: x.tolist() for key, x in entries.items()} == {
        "weight.data": [[0xE1, 7]],
        "weight.scales": [[1]],
    }


def test_a_wrong_state_dict_is_refused():
    model = quantize_(mlp(), "e2m1", 16, "ue4m3")
    saved, before = model.state_dict(), model[0].weight
    for error, entries in {
        "saved with the parts": {key: x for key, x in saved.items() if key != "0.weight.tensor_scale"},
        "not a quantized weight": mlp().state_dict(),
        "description is damaged": saved | {"0.weight": saved["0.weight"][:9]},
        "but the layer's is": saved | {"0" + key[1:]: x for key, x in saved.items() if key[0] == "2"},
        'Missing key.*"0.weight"': {"0.bias": saved["0.bias"]},
    }.items():
        with pytest.raises(RuntimeError, match=error):
            model.load_state_dict(entries)
        assert model[0].weight is before
    with pytest.raises(RuntimeError, match="size mismatch"):
        mlp().load_state_dict(saved, strict=False)


@on_each_device
def test_other_types(device):
    model, x = quantize_(mlp(device), "int8", "row"), torch.randn(5, 64, device=device)
    wanted = decoded(model, x.bfloat16())
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(model(x), wanted, rtol=2e-2, atol=2e-2)
    torch.testing.assert_close(model.bfloat16()(x.bfloat16()), wanted, rtol=2e-2, atol=2e-2)
    assert quantized_names(model.to("meta")) == [] and model[0].weight.is_meta


def test_jit_follows_a_quantized_model():
    model, x = quantize_(mlp(), "int8", "row"), torch.randn(5, 64)
    fused = fusemm.jit(model)
    with torch.no_grad():
        for _ in range(10):
            torch.testing.assert_close(fused(x), decoded(model, x))
            model.load_state_dict(quantize_(mlp(), "int8", "row").state_dict())


def test_load_keeps_a_checkpoint_s_codes_and_the_model_s_ties(tmp_path):
    def build():
        model = nn.ModuleDict(
            {"table": nn.Embedding(8, 16), "proj": nn.Linear(16, 8), "head": nn.Linear(16, 8, False)}
        )
        model.head.weight = model.table.weight
        return model

    codes, table = torch.randint(-8, 9, (8, 16)).float(), torch.randn(8, 16)
    tensors = {"proj.weight": codes.to(torch.float8_e4m3fn), "proj.weight_scale_inv": torch.full((1, 1), 0.5)}
    tensors |= {"table.weight": table, "proj.bias": torch.ones(8).half(), "head.bias": torch.zeros(8)}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    with torch.device("meta"):
        model = build()
    for error, wrong in {
        "lacks: 'proj.bias'": {key: x for key, x in tensors.items() if key != "proj.bias"},
        "lacks: 'head.bias'": tensors | {"head.bias": torch.ones(8)},
        "'proj.bias' has shape": tensors | {"proj.bias": torch.ones(9)},
    }.items():
        write(tmp_path, wrong, **config)
        with pytest.raises(fusemm.InvalidArgument, match=error):
            load_(model, tmp_path)
        assert all(parameter.is_meta for parameter in model.parameters())

    write(tmp_path, tensors, **config)
    for loaded in (load_(model, tmp_path), load_(build(), tmp_path)):
        assert loaded.head.weight is loaded.table.weight and torch.equal(loaded.head.weight, table)
        assert loaded.proj.weight.type == "e4m3" and torch.equal(loaded.proj(torch.eye(16)), codes.T / 2 + 1)

    write(tmp_path, tensors | {"head.weight": -table}, **config)
    load_(model, tmp_path)
    assert torch.equal(model.table.weight, table) and torch.equal(model.head.weight, -table)

    model.register_buffer("angles", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(fusemm.InvalidArgument, match="'angles' is on the meta device"):
        load_(model, tmp_path)


@pytest.mark.parametrize("prepare", [lambda model: model, lambda model: quantize_(model, "int4", 8)])
def test_a_layer_that_is_in_the_model_twice_takes_one_weight(prepare, tmp_path):
    def twice():
        return nn.Sequential(*[nn.Linear(8, 8, bias=False)] * 2)

    saved, x = prepare(twice()), torch.randn(5, 8)
    write(tmp_path, {key: part.clone() for key, part in saved.state_dict().items()})
    assert torch.equal(load_(twice(), tmp_path)(x), saved(x))
    write(tmp_path, prepare(nn.Sequential(twice()[0], twice()[0])).state_dict())
    with pytest.raises(fusemm.InvalidArgument, match=r"'0\.weight' and '1\.weight' differ"):
        load_(twice(), tmp_path)


def test_only_a_quantized_folder_has_scales_to_pass_over(tmp_path):
    names = ["0.input_scale", "0.input_scale_ub", "0.activation_scale", "0.up_proj_input_scale", "0.q_scale"]
    scales = {name: torch.ones(1) for name in names}
    write(tmp_path, quantize_(mlp(), "int8", "row").state_dict() | scales)
    assert quantized_names(load_(mlp(), tmp_path)) == ["0", "2"]
    write(tmp_path, mlp().state_dict() | scales)
    with pytest.raises(fusemm.InvalidArgument, match=r"the model lacks: .*'0\.q_scale'"):
        load_(mlp(), tmp_path)


def test_load_changes_no_integer(tmp_path):
    model = nn.Module()
    model.register_buffer("steps", torch.zeros(2, dtype=torch.int8))
    write(tmp_path, {"steps": torch.tensor([-3, 100])})
    assert load_(model, tmp_path).steps.tolist() == [-3, 100]
    for wrong in ([1, 300], [1, 0.5]):
        write(tmp_path, {"steps": torch.tensor(wrong)})
        with pytest.raises(fusemm.InvalidArgument, match=r"but the model's is torch\.int8"):
            load_(model, tmp_path)


@on_each_device
def test_equal_layers_share_a_graph_and_keep_their_own_weights(device):
    torch.compiler.reset()
    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(5, 64, device=device, requires_grad=True)
    # The last form has as many bytes as the first.
    for code_type, graphs in [("int4", 1), ("int4", 1), ("e2m1", 2)]:
        model = quantize_(mlp(device), code_type, 32)
        got, wanted = torch.compile(model, backend=counter, fullgraph=True)(x), decoded(model, x)
        del model
        gc.collect()
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, wanted)))
        assert counter.frame_count == graphs


def test_a_quantized_is_an_input_whether_passed_or_captured():
    class Layer:
        def __init__(self):
            self.weight = fusemm.quantize(torch.randn(8, 32), "int8", "row")

        @fusemm.jit
        def product(self, x):
            return x @ self.weight.mT

    def both(layer, x, other):
        return layer.product(x), fusemm.matmul(layer.weight, other), other.dtype, other.shape, other.device

    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(both, backend=counter, fullgraph=True, dynamic=True)
    for rows in (3, 5):
        arguments = Layer(), torch.randn(rows, 32), Layer().weight.mT
        got, wanted = compiled(*arguments), both(*arguments)
        assert all(map(torch.equal, got[:2], wanted[:2])) and got[2:] == wanted[2:]
    assert counter.frame_count == 1


def test_a_graph_s_backward_pass_reads_a_copy_of_the_weight():
    torch.compiler.reset()
    model, x = quantize_(mlp(), "int4", 32), torch.randn(5, 64, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        got = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, decoded(model, x))))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_stores_no_buffer(strict):
    model, x = quantize_(mlp(), "int4", 32), torch.randn(5, 64)
    with torch.no_grad():
        exported = torch.export.export(model, (x,), strict=strict)
        assert torch.equal(exported.module()(x), model(x))
    assert all(tensor.dtype != torch.uint8 for tensor in (exported.state_dict | exported.constants).values())


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_cuda_graphs_read_each_model_s_weights(device):
    torch.compiler.reset()
    models, x = [quantize_(mlp(device), "int4", 32) for _ in range(2)], torch.randn(5, 64, device=device)
    with torch.no_grad():
        for model in models * 3:
            got = torch.compile(model, mode="reduce-overhead", fullgraph=True)(x).clone()
            torch.testing.assert_close(got, decoded(model, x))
