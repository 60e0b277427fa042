"""What an inference engine links and runs. It installs build/release, or else the build in FUSEMM_BUILD."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from manual import ROOT
from safetensors.numpy import save_file

HEADERS = ROOT / "include/fusemm"
WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD, LAYERS, VOCABULARY, GROUP = 64, 96, 4, 2, 32, 3, 80, 32
PROMPT, STEPS = [5, 71, 0, 33], 6
EPSILON, THETA = 1e-3, 500.0
LLAMA3 = {
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="no GPU")]


def run(*command, cwd=None):
    done = subprocess.run([str(word) for word in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", os.environ.get("FUSEMM_BUILD", ROOT / "build/release"), "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory, prefix):
    def build(project, *targets):
        folder = tmp_path_factory.mktemp("build")
        run("cmake", "-S", ROOT / project, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}")
        run("cmake", "--build", folder, "--target", *targets)
        return folder

    return build


@pytest.fixture(scope="module")
def decode(built):
    return built("examples/cpp", "decode") / "decode"


# The shared library


@pytest.fixture(scope="module")
def exported(prefix):
    """Qualified names, without parameters."""
    (library,) = prefix.glob("lib*/**/libfusemm.so")
    assert re.search(r"soname: \[libfusemm\.so\.\d+\.\d+\]", run("readelf", "--dynamic", library))
    lines = run("nm", "--dynamic", "--defined-only", "--demangle", library).splitlines()
    names = {re.sub(r"^\S+ . (.* for )?|\[abi:\w+\]", "", line) for line in lines}
    return {re.sub(r"(?<!operator)\(.*", "", name) for name in names}


def code_of(pattern):
    return re.sub(r"(?s)//[^\n]*|/\*.*?\*/", "", "".join(path.read_text() for path in HEADERS.glob(pattern)))


def declared_functions():
    """Those in C, and those of C++ that are outside classes and have no body."""
    in_c = set(re.findall(r"\b(fusemm_\w+)\(", code_of("*.h")))
    in_cpp = re.findall(r"(?m)^\w[^(\n=]* (\w+|operator[^(]+)\((?:[^;{]|\{\})*\);$", code_of("*.hpp"))
    return in_c | {f"fusemm::{name}" for name in in_cpp}


def test_the_shared_library_exports_every_public_function(exported):
    assert {"fusemm_prepare", "fusemm::gelu", "fusemm::operator+"} <= declared_functions() <= exported
    assert {"fusemm::Launch::rebind", "fusemm::Error", "fusemm::InvalidArgument"} <= exported


def test_it_exports_nothing_else(exported):
    code = code_of("*.hpp")
    public = {f"fusemm::{name}" for name in re.findall(r"(?m)^inline constexpr \S+ (\w+) =", code)}
    for name, body in re.findall(r"(?ms)^(?:class|struct) (\w+)[^;{]*\{(.*?)^\};", code):
        methods = re.findall(r"(operator\(\)|operator\W+?|~?\w+)\(", body)
        public |= {f"fusemm::{name}", *(f"fusemm::{name}::{method}" for method in methods)}
    assert exported - public - declared_functions() == set()


def test_outside_programs_link_either_library(built):
    folder = built("tests/project/consumer", "shared_consumer", "static_c_consumer")
    assert run(folder / "shared_consumer").startswith("8 1 1 23\nInvalidArgument: ")
    assert run(folder / "static_c_consumer") == "W\n"
    assert "libfusemm.so" in run("readelf", "--dynamic", folder / "shared_consumer")
    assert "libfusemm.so" not in run("readelf", "--dynamic", folder / "static_c_consumer")


# A tiny Llama


def quantized(weight, bits, random):
    """As compressed-tensors packs it, and the values that it stands for."""
    codes = random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), weight.shape)
    scales = random.uniform(1, 2, (len(weight), weight.shape[1] // GROUP)) * weight.std() / codes.std()
    scales = scales.astype(weight.dtype)
    fields = (codes + 2 ** (bits - 1)).reshape(len(weight), -1, 32 // bits)
    words = (fields << np.arange(0, 32, bits)).sum(axis=-1).astype(np.uint32).view(np.int32)
    parts = {"_packed": words, "_scale": scales, "_shape": np.array(weight.shape)}
    return parts, codes * scales.astype(np.float64).repeat(GROUP, axis=1)


def write_model(folder, dtype=np.float32, bits=(None,) * LAYERS, **settings):
    """Gives the weights in float64. `bits` is by layer."""
    random = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)}
    if not settings.get("tie_word_embeddings"):
        shapes["lm_head"] = (VOCABULARY, WIDTH)
    of_layer = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * HEAD, WIDTH),
        "self_attn.k_proj": (KEY_HEADS * HEAD, WIDTH),
        "self_attn.v_proj": (KEY_HEADS * HEAD, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD),
        "mlp.gate_proj": (HIDDEN, WIDTH),
        "mlp.up_proj": (HIDDEN, WIDTH),
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in of_layer.items()}

    stored, values = {}, {}
    for name, shape in shapes.items():
        normal = random.standard_normal(shape)
        weight = (1 + normal / 4 if len(shape) == 1 else normal / shape[1] ** 0.5).astype(dtype)
        parts, values[name] = {"": weight}, weight.astype(np.float64)
        if name.endswith("_proj") and (width := bits[int(name.split(".")[2])]):
            parts, values[name] = quantized(weight, width, random)
        stored |= {f"{name}.weight{suffix}": part for suffix, part in parts.items()}
    save_file(stored, folder / "model.safetensors")

    config = {"model_type": "llama", "hidden_size": WIDTH, "head_dim": HEAD, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "rms_norm_eps": EPSILON}
    scheme = {"type": "int", "strategy": "group", "group_size": GROUP, "symmetric": True}
    if groups := {f"int{n}": {"targets": ["Linear"], "weights": scheme | {"num_bits": n}} for n in bits if n}:
        method = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
        config["quantization_config"] = method | {"config_groups": groups}
    (folder / "config.json").write_text(json.dumps(config | settings))
    return values


def frequencies(is_stretched):
    plain = THETA ** -(np.arange(0, HEAD, 2) / HEAD)
    if not is_stretched:
        return plain
    turns = LLAMA3["original_max_position_embeddings"] * plain / (2 * np.pi)
    ends = [LLAMA3["low_freq_factor"], LLAMA3["high_freq_factor"]]
    return plain * np.interp(turns, ends, [1 / LLAMA3["factor"], 1])


def log_probabilities(weights, tokens, is_stretched):
    """After each token. It takes them all at once, with no cache, and rotates by complex numbers."""
    count = len(tokens)
    turns = np.exp(1j * np.arange(count)[:, None, None] * frequencies(is_stretched))

    def norm(x, gain):
        return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + EPSILON) * gain

    def rotate(heads):
        pairs = (heads[..., : HEAD // 2] + 1j * heads[..., HEAD // 2 :]) * turns
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    x = weights["model.embed_tokens"][tokens]
    for layer in range(LAYERS):
        w = {name.split(".")[-1]: value for name, value in weights.items() if f".layers.{layer}." in name}
        h = norm(x, w["input_layernorm"])
        q, k, v = ((h @ w[f"{name}_proj"].T).reshape(count, -1, HEAD) for name in "qkv")
        k, v = (heads.repeat(HEADS // KEY_HEADS, axis=1) for heads in (rotate(k), v))
        shares = np.tril(np.exp(np.einsum("thd,shd->hts", rotate(q), k) / HEAD**0.5))
        attended = np.einsum("hts,shd->thd", shares / shares.sum(axis=-1, keepdims=True), v)
        x = x + attended.reshape(count, -1) @ w["o_proj"].T
        h = norm(x, w["post_attention_layernorm"])
        gate = h @ w["gate_proj"].T
        x = x + (gate / (1 + np.exp(-gate)) * (h @ w["up_proj"].T)) @ w["down_proj"].T
    logits = norm(x, weights["model.norm"]) @ weights.get("lm_head", weights["model.embed_tokens"]).T
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


MODELS = {
    "f32": {"rope_theta": THETA},
    "f16, tied": {"dtype": np.float16, "tie_word_embeddings": True, "rope_parameters": {"rope_theta": THETA}},
    "stretched": {"rope_theta": THETA, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "int4 in f16": {"dtype": np.float16, "bits": [4, 4, 4], "rope_theta": THETA},
    "mixed in f32": {"bits": [4, 8, 4], "rope_theta": THETA},
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("model", MODELS)
def test_the_decoding_example_matches_a_reference(decode, tmp_path, model, device):
    weights = write_model(tmp_path, **MODELS[model])
    lines = [line.split() for line in run(decode, tmp_path, device, STEPS, *PROMPT).splitlines()]
    tokens, found = [int(token) for token, _ in lines], [float(value) for _, value in lines]
    wanted = log_probabilities(weights, PROMPT + tokens[:-1], model == "stretched")[len(PROMPT) - 1 :]
    error = 2e-2 if "f16" in model else 1e-4
    np.testing.assert_allclose(found, wanted[range(STEPS), tokens], rtol=0, atol=error)
    np.testing.assert_allclose(found, wanted.max(axis=-1), rtol=0, atol=error)


@pytest.mark.parametrize(
    ("settings", "token", "message"),
    [
        ({"model_type": "gemma"}, 1, "only model_type llama"),
        ({"attention_bias": True}, 1, "without a bias"),
        ({"rope_scaling": {"type": "yarn"}}, 1, "RoPE of type yarn"),
        ({"num_hidden_layers": LAYERS + 1}, 1, f"'model.layers.{LAYERS}."),
        ({}, VOCABULARY, f"no token {VOCABULARY}"),
    ],
)
def test_the_decoding_example_refuses_what_it_cannot_run(decode, tmp_path, settings, token, message):
    write_model(tmp_path, **settings)
    done = subprocess.run([decode, tmp_path, "cpu", "1", str(token)], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def test_a_project_in_c_alone_rebinds_a_launch_to_quantized_weights(built, tmp_path):
    weights = write_model(tmp_path, bits=[4, 4, 4])
    names = [f"model.layers.{layer}.mlp.up_proj" for layer in range(LAYERS)]
    lines = run(built("examples/c", "layers") / "layers", tmp_path, *(f"{name}.weight" for name in names))
    found = [float(line.split()[1]) for line in lines.splitlines()]
    np.testing.assert_allclose(found, [weights[name].sum(axis=1).max() for name in names], rtol=1e-4)
