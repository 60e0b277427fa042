"""Unchanged Hugging Face models, with their real weights, through torch.compile(backend="fusemm")."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCHES = [
    ["The capital of France is a large and very old city.", "Matrix products are fast."],
    ["One kernel is enough.", "It rained all day, and so we stayed at home and read until dark.", "Yes."],
    ["She sold the house."] * 4,
]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilgpt2", AutoModelForCausalLM),
        ("google-bert/bert-base-uncased", AutoModelForMaskedLM),
    ],
)
def test_every_linear_layer_runs_on_fusemm_and_gives_eager_s_logits(name, kind):
    torch.compiler.reset()
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = kind.from_pretrained(name, use_kernels=False).to(DEVICE)
    exact = kind.from_pretrained(name, dtype=torch.float64, use_kernels=False).to(DEVICE)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    layers = sum(isinstance(module, torch.nn.Linear | Conv1D) for module in model.modules())
    decisions = []
    compiled = torch.compile(model, backend="fusemm", fullgraph=True, options={"report": decisions.append})

    # The second batch makes the sizes dynamic, and the third runs that graph again.
    for sentences in BATCHES:
        inputs = tokenizer(sentences, padding=True, return_tensors="pt").to(DEVICE)
        with torch.no_grad():
            eager, wanted = model(**inputs).logits, exact(**inputs).logits
            compiled(**inputs)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                got = compiled(**inputs).logits
        calls = [event.name for event in profile.events()]
        assert sum(decision.program is not None for decision in decisions) in (layers, 2 * layers)
        assert not {"aten::mm", "aten::addmm", "aten::linear"} & set(calls)
        ours, theirs = (float((logits - wanted).norm() / wanted.norm()) for logits in (got, eager))
        print(f"{name}: {layers} layers; error against f64 {ours:.1e}, eager's {theirs:.1e}")
        assert ours < 1e-5
        assert torch.equal(got.argmax(-1), eager.argmax(-1))
