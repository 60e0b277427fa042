"""Times transformers' own models under eager PyTorch, Inductor and torch.compile(backend="fusemm").

    python benchmarks/models.py [--only NAME,...] [--layers N] [--profile] [--report]

It needs a GPU, transformers and peft. The models have their published sizes and random bf16 weights. A step
of training is the forward and the backward pass. Decoding is replayed from a CUDA graph.
"""

import argparse
import copy
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from comparison import peak_megabytes
from timing import ON_GPU, Captured, Run, machine, race

CACHED_TOKENS = 1024
# The rate does not change the time, and this one leaves the gradients comparable.
DROPOUT = 1e-7


def llama(layers: int = 16) -> Any:
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def adapted_llama(layers: int = 16) -> Any:
    import peft

    adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(llama(layers), adapters)


def qwen(layers: int = 4) -> Any:
    config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, head_dim=128, norm_topk_prob=True)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")


def bert(layers: int = 12) -> Any:
    config = transformers.BertConfig(
        num_hidden_layers=layers, hidden_dropout_prob=DROPOUT, attention_probs_dropout_prob=0
    )
    return transformers.AutoModelForMaskedLM.from_config(config)


def training(model: Any, forward: Any, tokens: Any) -> Run:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return lambda: torch.autograd.grad(
        forward(input_ids=tokens, labels=tokens, use_cache=False).loss, trained
    )


def prefill(model: Any, forward: Any, tokens: Any) -> Run:
    return torch.no_grad()(lambda: [forward(input_ids=tokens, use_cache=False, logits_to_keep=1).logits])  # type: ignore[no-any-return]


def decoding(model: Any, forward: Any, tokens: Any) -> Run:
    cache = transformers.StaticCache(model.config, max_cache_len=CACHED_TOKENS)
    with torch.no_grad():
        model(input_ids=tokens.repeat(1, CACHED_TOKENS - 1), past_key_values=cache, logits_to_keep=1)
    counters = [layer.cumulative_length for layer in cache.layers]

    def last_token() -> list[Any]:
        with torch.no_grad():
            logits = forward(input_ids=tokens, past_key_values=cache).logits
            torch._foreach_add_(counters, -1)  # The next call takes the same place.
        return [logits]

    return last_token


@dataclass(frozen=True)
class Case:
    title: str
    make: Callable[..., Any]
    job: Callable[[Any, Any, Any], Run]
    shape: tuple[int, int]  # Sequences, and tokens in each.


CASES = {
    "decode": Case("Llama 3.2 1B, decoding 1 sequence", llama, decoding, (1, 1)),
    "decode_batch": Case("Llama 3.2 1B, decoding 32 sequences", llama, decoding, (32, 1)),
    "prefill": Case("Llama 3.2 1B, prefill of 4 x 2,048 tokens", llama, prefill, (4, 2048)),
    "train": Case("Llama 3.2 1B, training on 4 x 2,048 tokens", llama, training, (4, 2048)),
    "lora": Case("The same with LoRA", adapted_llama, training, (4, 2048)),
    "experts_prefill": Case(
        "4 layers of Qwen3-30B-A3B, prefill of 4 x 2,048 tokens", qwen, prefill, (4, 2048)
    ),
    "experts_train": Case(
        "4 layers of Qwen3-30B-A3B, training on 2 x 2,048 tokens", qwen, training, (2, 2048)
    ),
    "bert": Case("BERT-base, training on 32 x 512 tokens", bert, training, (32, 512)),
}


def relative_error(found: Any, wanted: Any) -> float:
    misses = [(ours.float() - right).norm() for ours, right in zip(found, wanted, strict=True)]
    return float(torch.stack(misses).norm() / torch.stack([right.norm() for right in wanted]).norm())


def print_kernels(name: str, run: Run) -> None:
    """A kernel that starts early waits for the one before it, so each is timed from that one's end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    times: Counter[str] = Counter()
    busy_until = 0
    for kernel in sorted(kernels, key=lambda event: event.time_range.end):
        times[kernel.name[:90]] += kernel.time_range.end - max(kernel.time_range.start, busy_until)
        busy_until = kernel.time_range.end
    print(f"\n{name}: {len(kernels)} kernels")
    print("".join(f"{time:10.1f} us  {kernel}\n" for kernel, time in times.most_common(20)))


def measure(case: Case, options: argparse.Namespace) -> bool:
    """Prints a row. fusemm is right if it is at most twice as far from f32 as eager PyTorch is."""
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device("cuda"):
        model = (case.make(options.layers) if options.layers else case.make()).bfloat16()
        tokens = torch.randint(model.config.vocab_size, case.shape)
    model.train(case.job is training).set_attn_implementation("full")
    in_f32 = copy.deepcopy(model).float()
    wanted = case.job(in_f32, in_f32, tokens)()
    del in_f32

    report = {"report": print} if options.report else {}
    forwards = {
        "eager": model,
        "inductor": torch.compile(model, dynamic=False),
        "fusemm": torch.compile(model, dynamic=False, backend="fusemm", options=report),
    }
    runs = {name: case.job(model, forward, tokens) for name, forward in forwards.items()}
    errors = {name: relative_error(run(), wanted) for name, run in runs.items()}
    del wanted
    peaks = [peak_megabytes(runs[name]) for name in ("inductor", "fusemm")]
    if case.job is decoding:
        runs = {name: Captured(run) for name, run in runs.items()}
    times = race(runs)

    is_right = errors["fusemm"] <= 2 * errors["eager"]
    verdict = f"{times['inductor'] / times['fusemm']:.2f}x" if is_right else "WRONG"
    cells = [*(f"{time:,.0f}" for time in times.values()), verdict, *(f"{peak:,.0f}" for peak in peaks)]
    print(f"| {case.title} | {' | '.join(cells)} |", flush=True)
    for name in ("inductor", "fusemm") if options.profile else ():
        print_kernels(name, runs[name])
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(CASES), help="case names, separated by commas")
    parser.add_argument("--layers", type=int, help="for every model, to compile sooner")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take longest")
    parser.add_argument("--report", action="store_true", help="say what becomes of each product")
    options = parser.parse_args()
    if unknown := set(options.only.split(",")) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}: the known ones are {', '.join(CASES)}")
    if not ON_GPU:
        sys.exit("This benchmark needs a GPU.")
    # Every sequence is full. Under a name that transformers has no mask for, attention takes none.
    transformers.AttentionInterface.register("full", transformers.AttentionInterface()["sdpa"])
    print(f"{machine()}, transformers {transformers.__version__}. Times are in microseconds.\n")
    print("| Case | Eager | Inductor | fusemm | Over Inductor | Inductor's MB | fusemm's MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    verdicts = [measure(CASES[name], options) for name in options.only.split(",")]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
