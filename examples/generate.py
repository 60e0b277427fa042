"""Quantizes a pretrained language model, and compares its text, speed and accuracy with the original's.

    pip install transformers
    python examples/generate.py [MODEL] [--format int4:32:f16 ...]

MODEL is a folder, or a name on Hugging Face. The default is a download of 270 MB.
"""

import argparse
import copy
import time
from typing import Any

import fusemm
import fusemm.torch
import torch
import torch.nn.functional as F
from common import DEVICE, DTYPE
from transformers import AutoModelForCausalLM, AutoTokenizer

FORMATS = ["int8:row", "e4m3:row", "int4:128:f16", "int4:32:f16", "e2m1:32:ue8m0", "e2m1:16:ue4m3"]
TEXT = (
    "The river rises in the hills to the north of the town and reaches the sea forty miles later. For "
    "most of the year it is shallow enough to cross on foot, but in spring, when the snow melts, it can "
    "rise by several feet in a single night. The first bridge was built of wood and was carried away "
    "twice. The second was built of stone, and it is still in use today. On market days the farmers bring"
    " their cattle over it early in the morning, and by noon the square is so crowded that it is hard to "
    "walk from one side to the other."
)


def checked_format(form: str) -> str:
    """So that a mistake shows before the download."""
    if form.count(":") not in (1, 2):
        raise argparse.ArgumentTypeError(f"{form!r} is not such as int8:row or int4:32:f16")
    try:
        fusemm.quantize(torch.zeros(1, 1), *form.split(":"))
    except fusemm.Error as error:
        raise argparse.ArgumentTypeError(error) from None
    return form


def quantized(original: Any, form: str) -> Any:
    code_type, block, *scale_dtype = form.split(":")
    return fusemm.torch.quantize_(copy.deepcopy(original), code_type, block, *scale_dtype)


def megabytes(model: Any) -> float:
    layers = (module for module in model.modules() if isinstance(module, fusemm.torch.QuantizedLayer))
    coded = [
        value for layer in layers for value in vars(layer).values() if isinstance(value, fusemm.Quantized)
    ]
    return float(sum(weight.nbytes for weight in (*model.parameters(), *coded)) / 1e6)


def generate(model: Any, prompt: Any, count: int) -> tuple[Any, float]:
    """The most likely tokens, and how many come in a second. The first run compiles, and is not timed."""
    for _ in range(2):
        start = time.perf_counter()
        tokens = model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False).cpu()
    return tokens[0, -count:], count / (time.perf_counter() - start)


def report(original: Any, tokenizer: Any, forms: list[str], question: str, count: int) -> None:
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    else:
        prompt = tokenizer(question, return_tensors="pt")
    passage = tokenizer(TEXT, return_tensors="pt").input_ids.to(DEVICE)

    def predictions(model: Any) -> Any:
        return model(passage).logits[0].float().log_softmax(-1)

    exact, rows = predictions(original), []
    for form in (None, *forms):
        model = quantized(original, form) if form else original
        label, predicted = form or str(DTYPE).removeprefix("torch."), predictions(model)
        tokens, speed = generate(model, prompt.to(DEVICE), count)
        print(f"{label}: {tokenizer.decode(tokens, skip_special_tokens=True)}\n")
        perplexity = F.nll_loss(predicted[:-1], passage[0, 1:]).exp()
        divergence = F.kl_div(predicted, exact, reduction="batchmean", log_target=True)
        rows.append(
            f"{label:<16}{megabytes(model):>8.1f}{speed:>17.1f}{perplexity:>12.2f}{divergence:>15.4f}"
        )

    print(f"On {DEVICE}. Accuracy is for a passage of {passage.numel()} tokens.")
    print("weights               MB  tokens a second  perplexity  KL divergence", *rows, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--format",
        action="append",
        type=checked_format,
        metavar="TYPE:BLOCK[:SCALE_DTYPE]",
        help="int8:row and int4:32:f16 by default",
    )
    parser.add_argument("--all", action="store_true", help=f"the formats {', '.join(FORMATS)}")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    given = parser.parse_args()
    if given.tokens < 1:
        parser.error("--tokens must be at least 1")

    forms = FORMATS if given.all else given.format or ["int8:row", "int4:32:f16"]
    original = AutoModelForCausalLM.from_pretrained(given.model, dtype=DTYPE, use_kernels=False).to(DEVICE)
    with torch.inference_mode():
        report(original, AutoTokenizer.from_pretrained(given.model), forms, given.prompt, given.tokens)


if __name__ == "__main__":
    main()
