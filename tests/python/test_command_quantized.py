"""Quantized tensors on the command line."""

import json

import fusemm
import numpy as np
import pytest
import safetensors.torch
import torch
from command import Command

INT4 = ("--type", "int4", "--block", 32)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    tensors = {"up": torch.randn(8, 70), "down": torch.randn(70, 8), "bias": torch.randn(8)}
    safetensors.torch.save_file(tensors, "model.safetensors")
    np.save("x.npy", torch.randn(3, 70).numpy())
    return Command(tmp_path)


def test_quantize_and_run(command, target):
    report = command("quantize", "model.safetensors", "-o", "q.safetensors", *INT4, "--scale-dtype", "f16")
    up = safetensors.torch.load_file("model.safetensors")["up"]
    plain = fusemm.dequantize(fusemm.quantize(up, "int4", 32, "f16"))
    assert (
        f"up: f32 [8, 70], error {(plain - up).norm() / up.norm():.2%}" in report
        and "bias: left out" in report
    )
    assert fusemm.load_quantized("q.safetensors").keys() == {"up", "down"}

    where = ("--backend", "model") if target.name == "model" else ("--device", target.device)
    command("run", "relu(x @ up.T)", "x=x.npy", "up=q.safetensors", "-o", "y.npy", *where)
    np.testing.assert_allclose(np.load("y.npy"), (np.load("x.npy") @ plain.numpy().T).clip(0), atol=1e-5)
    assert "it has down, up" in command.refusal("run", "x @ w.T", "x=x.npy", "w=q.safetensors", *where)
    assert "already quantized" in command.refusal("quantize", "q.safetensors", "-o", "2.safetensors", *INT4)
    safetensors.torch.save_file({"up.weight_scale": torch.ones(8, 2)}, "other.safetensors")
    assert "already quantized" in command.refusal(
        "quantize", "other.safetensors", "-o", "2.safetensors", *INT4
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("model.safetensors", "-o", "./model.safetensors", *INT4), "also an input"),
        (("x.npy", "-o", "q.npy", *INT4), "must end in .safetensors"),
        (("x.npy", "x.npy", "-o", "q.safetensors", *INT4), "two inputs are named 'x'"),
        (("x.npy", "absent.npy", "-o", "q.safetensors", *INT4), "absent.npy"),
        (("x.npy", "-o", "q.safetensors", "--type", "int4", "--block", 0), "unknown block '0'"),
    ],
)
def test_a_bad_request_writes_nothing(command, words, message):
    assert message in command.refusal("quantize", *words)


def test_explain_counts_the_bytes_of_codes(command):
    weights = command("explain", "x @ w", "x=1x4096:f32", "w=4096x1000:f32:int4:128:t", "--device", "cpu")
    assert "int4 codes in groups of 128" in weights and "on 2.196 MB" in weights
    both = command(
        "explain", "x @ w.T", *(f"{name}=256x256:bf16:int8:row" for name in "xw"), "--platform", "h100"
    )
    assert "x (int8) times w (int8)" in both
    assert "SIZES:TYPE:CODES:BLOCK" in command.refusal("explain", "x @ x", "x=8x8:f32:int4")


def test_bench_takes_forms_from_a_table(command):
    (command.folder / "shapes.csv").write_text("M,codes,block\n1,int4,32\n20,e4m3,row\n")
    words = ("x @ w.T", "x=Mx64:f16", "w=48x64:f16:codes:block", "--shapes", "shapes.csv")
    results = json.loads(command("bench", *words, "--seconds", 0, "--json", "-", "--device", "cpu"))[
        "results"
    ]
    assert [result["arguments"][1] for result in results] == ["w=48x64:f16:int4:32", "w=48x64:f16:e4m3:row"]
