"""The back end under DDP and FSDP2. The file is also the program that each rank runs."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

hf = pytest.importorskip("transformers")

VOCABULARY = 320


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize(("transport", "ranks"), [("gloo", 2), ("nccl", 1)])
def test_training_follows_one_eager_process(tmp_path, transport, ranks, wrapper):
    if transport == "nccl" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    environment = os.environ | {f"{transport.upper()}_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if transport == "gloo":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, __file__, str(tmp_path / "store"), transport, wrapper, str(ranks)]
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(ranks)]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def under_ddp(model, how):
    # Small buckets, so that Dynamo cuts the graph at several of them.
    return torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2), **how)


def under_fsdp(model, how):
    from torch.distributed.fsdp import fully_shard

    for layer in model.model.layers:
        layer.compile(**how)
        fully_shard(layer)
    return fully_shard(model)


def trained(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for tokens in batches:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]


def main(store, transport, wrapper, ranks, rank):
    dist.init_process_group(transport, f"file://{store}", timedelta(seconds=500), ranks, rank)
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4}
    with torch.device("cuda" if transport == "nccl" else "cpu"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=VOCABULARY))
        batches = torch.randint(VOCABULARY, (3, 4, 16))
    wanted, decisions = trained(copy.deepcopy(model), batches), []

    wrap = {"ddp": under_ddp, "fsdp": under_fsdp}[wrapper]
    model = wrap(model, {"backend": "fusemm", "options": {"report": decisions.append}})
    torch.testing.assert_close(trained(model, batches[:, rank::ranks]), wanted, rtol=1e-4, atol=1e-5)
    assert any(decision.product.startswith("backward") for decision in decisions)
    assert sum(decision.program is not None for decision in decisions) > len(decisions) / 2
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:]))
