"""experts_implementation="fusemm" against "eager", on transformers' models, which are small and random."""

import subprocess
import sys

import fusemm
import pytest
import torch
from fusemm.torch import quantize_, register_experts
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, EXPERTS = 64, 4
SIZES = {
    "vocab_size": 96,
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
CONFIGS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS},  # Transposed, interleaved and with biases.
}
LAYERS = {
    "nemotron_h": ("NemotronHExperts", {"n_routed_experts": EXPERTS}),  # With no gate.
    "ergo": ("ErgoExperts", {"num_experts": EXPERTS}),  # With no gate, and a norm for each expert.
}
TOKENS = torch.arange(12, device=DEVICE).view(2, 6) * 7
CHOICES = torch.tensor([[0, 3], [3, 1], [1, 0], [3, 0], [0, 1]], device=DEVICE)  # Expert 2 gets no row.

register_experts()


def build(name, implementation):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **SIZES, **CONFIGS[name])
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation).to(DEVICE)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.data.normal_(std=0.2)
    return model


def layer(name, implementation):
    if name in CONFIGS:
        return build(name, implementation).model.layers[0].mlp.experts
    if name not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {name}")
    kind, sizes = LAYERS[name]
    config = AutoConfig.for_model(
        name, hidden_size=WIDTH, moe_intermediate_size=32, **sizes, experts_implementation=implementation
    )
    experts = getattr(pytest.importorskip(f"transformers.models.{name}.modeling_{name}"), kind)(config)
    torch.manual_seed(0)
    for parameter in experts.parameters():
        parameter.data.normal_(std=0.2)
    return experts.to(DEVICE)


def inputs(dtype=torch.float32):
    torch.manual_seed(1)
    x, shares = torch.randn(5, WIDTH, device=DEVICE), torch.rand(5, 2, device=DEVICE)
    return x.to(dtype).requires_grad_(), shares.requires_grad_()


def with_gradients(result, *sources):
    torch.manual_seed(2)
    upstream = torch.randn(result.shape, device=DEVICE).to(result.dtype)
    return result, *torch.autograd.grad(result, sources, upstream)


def trained(experts, choices=CHOICES, dtype=torch.float32, run=None):
    x, shares = inputs(dtype)
    result = (experts if run is None else run)(x, choices, shares)
    return with_gradients(result, x, shares, *experts.parameters())


def assert_close(got, wanted, tolerance=1e-4):
    for mine, theirs in zip(got, wanted, strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        assert (mine - theirs).float().norm() <= tolerance * theirs.float().norm()


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


def compiled(module, calls=None, **options):
    """`calls` gets the number of fusemm's calls in each graph."""

    def backend(graph, examples):
        if calls is not None:
            homes = [getattr(node.target, "__module__", None) or "" for node in graph.graph.nodes]
            calls.append(sum(home.startswith("fusemm") for home in homes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    torch.compiler.reset()
    return torch.compile(module, backend=backend, fullgraph=True, **options)


def operators_of(run, *arguments):
    with Operators() as seen:
        run(*arguments)
    return seen.names


def count_of_calls(run, *arguments):
    """Also checks that nothing reads a value on the host."""
    names = operators_of(run, *arguments)
    assert not {"aten::_local_scalar_dense", "aten::nonzero", "aten::bincount"} & set(names)
    return names.count("fusemm::run")


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_trains_as_with_eager_experts(name):
    model, eager = build(name, "fusemm"), build(name, "eager")
    wanted = with_gradients(eager(TOKENS).logits, *eager.parameters())
    for run in model, compiled(model):
        assert_close(with_gradients(run(TOKENS).logits, *model.parameters()), wanted)


def test_a_model_is_loaded_and_switched(tmp_path):
    model = build("qwen3_moe", "eager").eval()
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="fusemm", use_kernels=False
    )
    loaded.to(DEVICE)
    wanted = model.generate(TOKENS, max_new_tokens=3, do_sample=False)
    assert torch.equal(loaded.generate(TOKENS, max_new_tokens=3, do_sample=False), wanted)

    def calls(model):
        return operators_of(model, TOKENS).count("fusemm::run")

    assert (calls(loaded), calls(model)) == (2, 0)
    model.set_experts_implementation("fusemm")
    assert calls(model) == 2


@pytest.mark.parametrize("name", [*CONFIGS, *LAYERS])
def test_a_layer_is_one_function(name):
    experts, eager = layer(name, "fusemm"), layer(name, "eager")
    assert_close(trained(experts), trained(eager))
    x, shares = inputs()
    assert count_of_calls(experts, x, CHOICES, shares) == 1
    assert experts(x[:0], CHOICES[:0], shares[:0]).shape == (0, WIDTH)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "ergo"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_in_bf16(name, autocasts):
    experts, dtype = layer(name, "fusemm"), torch.float32 if autocasts else torch.bfloat16
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
        got = trained(experts.to(dtype), dtype=dtype)
    exact = trained(layer(name, "eager"))
    assert (got[0].dtype, got[1].dtype, got[2].dtype) == (dtype, dtype, torch.float32)
    assert_close([each.float() for each in got], exact, 3e-2)
    assert not torch.allclose(got[0].float(), exact[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "ergo"])
def test_the_experts_of_other_ranks_add_nothing(name):
    experts, eager = layer(name, "fusemm"), layer(name, "eager")
    experts._is_expert_parallel = True
    choices = torch.tensor([[0, 4], [4, 9], [1, 0], [3, 4], [7, 1]], device=DEVICE)
    is_here = choices < EXPERTS

    def without_the_others(x, choices, shares):
        return eager(x, choices.where(is_here, 0), shares * is_here)

    assert_close(trained(experts, choices), trained(eager, choices, run=without_the_others))


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, a bad index ends the process's use of it")
@pytest.mark.parametrize("number", [-1, EXPERTS + 1])
def test_an_expert_that_does_not_exist_is_refused(number):
    experts, (x, shares) = layer("mixtral", "fusemm"), inputs()
    experts._is_expert_parallel = False
    with pytest.raises(fusemm.InvalidArgument, match=f"index {number}, which is out of range"):
        experts(x, CHOICES.where(CHOICES != 3, number), shares)


class Cumulative(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(-1).tanh()


@pytest.mark.parametrize(("activation", "calls"), [(torch.nn.GELU, 1), (Cumulative, 3)])
def test_a_gate_outside_the_language_runs_between_the_parts(activation, calls):
    experts, eager = layer("mixtral", "fusemm"), layer("mixtral", "eager")
    trained(experts)  # The new activation must be noticed.
    experts.act_fn = eager.act_fn = activation()
    wanted, graphs = trained(eager), []
    for run in experts, experts, compiled(experts, graphs, dynamic=True):
        assert_close(trained(experts, run=run), wanted)
    x, shares = inputs()
    assert count_of_calls(experts, x, CHOICES, shares) == calls
    x, shares = (each[:3].detach().requires_grad_() for each in (x, shares))
    assert_close([run(x, CHOICES[:3].clone(), shares)], [wanted[0][:3]])
    assert graphs == [calls]


def test_a_hook_that_records_the_activation_sees_every_call():
    experts, seen = layer("mixtral", "fusemm"), []
    wanted = trained(experts)
    experts.act_fn.register_forward_hook(lambda module, given, result: seen.append(result))
    for _ in range(2):
        assert_close(trained(experts), wanted)
    assert [(type(each), each.shape) for each in seen] == [(torch.Tensor, (10, 32))] * 2


def test_a_change_of_the_gates_settings_is_followed():
    experts, eager = layer("gpt_oss", "fusemm"), layer("gpt_oss", "eager")
    fast = compiled(experts)
    for limit in 7.0, 0.5:
        experts.limit = eager.limit = limit
        for run in experts, fast:
            assert_close(trained(experts, run=run), trained(eager))


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_quantized_experts_are_one_function_too(name):
    experts, (x, shares) = quantize_(layer(name, "eager"), "int8", 32, progress=False), inputs()
    assert_close([experts(x, CHOICES, shares)], [layer(name, "eager")(x, CHOICES, shares)], 3e-2)
    graphs = []
    assert_close([compiled(experts, graphs)(x, CHOICES, shares)], [experts(x, CHOICES, shares)])
    assert graphs == [1]


def test_importing_fusemm_leaves_transformers_alone():
    code = "import sys, fusemm.torch; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
