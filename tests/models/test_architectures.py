"""Small unchanged models with random weights, under the back end of torch.compile and under eager PyTorch."""

import copy

import pytest
import torch
from torch._dynamo.utils import counters

hf = pytest.importorskip("transformers")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 320
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SMALL | {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "pad_token_id": 0}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "experts_implementation": "grouped_mm"}


def tokens(batch=3, length=24):
    return torch.randint(1, VOCABULARY, (batch, length))


def decoder(config):
    ids, mask = tokens(), torch.ones(3, 24, dtype=torch.int64)
    mask[0, 20:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return hf.AutoModelForCausalLM.from_config(config), inputs | {"use_cache": False}


def masked(config):
    return hf.AutoModelForMaskedLM.from_config(config), {"input_ids": tokens(), "labels": tokens()}


def translator(config):
    return hf.AutoModelForSeq2SeqLM.from_config(config), {"input_ids": tokens(), "labels": tokens(3, 9)}


def classifier(name, **sizes):
    model = pytest.importorskip("timm").create_model(name, num_classes=10, **sizes)
    torch.nn.init.normal_(model.get_classifier().weight, std=0.1)  # Some start with zeros.
    return model, {"x": torch.randn(3, 3, 32, 32)}


def checkpointed():
    model, inputs = decoder(hf.LlamaConfig(**DECODER))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model, inputs


def adapted():
    peft = pytest.importorskip("peft")
    model, inputs = decoder(hf.LlamaConfig(**DECODER))
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapters), inputs


MODELS = {
    "mistral": lambda: decoder(hf.MistralConfig(**DECODER, sliding_window=8)),
    "qwen2": lambda: decoder(hf.Qwen2Config(**DECODER)),
    "gemma2": lambda: decoder(hf.Gemma2Config(**DECODER, head_dim=16)),
    "phi3": lambda: decoder(hf.Phi3Config(**DECODER, eos_token_id=1)),
    "gpt_neox": lambda: decoder(hf.GPTNeoXConfig(**SMALL, vocab_size=VOCABULARY)),
    "opt": lambda: decoder(hf.OPTConfig(**DECODER, ffn_dim=96, word_embed_proj_dim=32, dropout=0)),
    "mixtral": lambda: decoder(hf.MixtralConfig(**EXPERTS, num_local_experts=4)),
    "llama_checkpointed": checkpointed,
    "llama_adapted": adapted,
    "modernbert": lambda: masked(hf.ModernBertConfig(**SMALL, vocab_size=VOCABULARY, pad_token_id=0)),
    "t5": lambda: translator(
        hf.T5Config(
            d_model=64,
            d_kv=16,
            d_ff=96,
            num_layers=1,
            num_heads=4,
            vocab_size=VOCABULARY,
            dropout_rate=0,
            decoder_start_token_id=0,
        )
    ),
    "vit": lambda: classifier("vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=48, depth=2),
    "swin": lambda: classifier(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        embed_dim=24,
        depths=(2, 1),
        num_heads=(2, 4),
        window_size=4,
        drop_path_rate=0,
    ),
    "convnext": lambda: classifier("convnext_tiny", depths=(1, 1, 1, 1), dims=(16, 24, 32, 40)),
    "mixer": lambda: classifier("mixer_s16_224", img_size=32),
}


def outcome(model, forward, inputs, autocast):
    """The logits, the loss and all gradients as one vector."""
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        result = forward(**inputs)
    logits = getattr(result, "logits", result)
    loss = result.loss if "labels" in inputs else logits.float().sin().mean()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
    return logits.detach(), loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def graphs_of(model, inputs, autocast, **how):
    torch.compiler.reset()
    counters.clear()
    found = outcome(model, torch.compile(model, **how), inputs, autocast)
    return found, counters["stats"]["unique_graphs"]


def distance(got, wanted):
    return float((got.double() - wanted.double()).norm() / wanted.double().norm())


@pytest.mark.parametrize("autocast", [False, True], ids=["f32", "autocast"])
@pytest.mark.parametrize("name", MODELS)
def test_results_and_gradients_are_eager_s(name, autocast):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    model = model.to(DEVICE).train()
    inputs = {key: x.to(DEVICE) if torch.is_tensor(x) else x for key, x in inputs.items()}
    exact, eager = (outcome(model, model, inputs, narrow) for narrow in (False, autocast))

    decisions, twin = [], copy.deepcopy(model)
    got, graphs = graphs_of(twin, inputs, autocast, backend="fusemm", options={"report": decisions.append})
    assert graphs == graphs_of(model, inputs, autocast, backend="eager")[1]
    assert sum(decision.program is not None for decision in decisions) > len(decisions) / 2
    for ours, theirs, wanted in zip(got, eager, exact, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        # One number can be right by chance, so a loss may be as far off as the logits are.
        allowed = distance(theirs, wanted) if wanted.dim() else distance(eager[0], exact[0])
        assert distance(ours, wanted) <= 2 * allowed + (2**-8 if autocast else 1e-5)
