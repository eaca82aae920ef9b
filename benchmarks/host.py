"""What a step costs the host, and how long the first one takes, beside FSDP2.

Each measurement is one process, which is rank 0 of 8 on torch's fake process group. Its model is so thin that compute
vanishes, and nothing is sent, so the time is Python's and the dispatcher's.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator

from turns import Job, alternate, by_round, hand_over, ratio, started

PEERS = {"fsdp2": "fsdp2", "fsdp2-compiled": "fsdp2", "zcompile-eager": "fsdp2", "zcompile": "fsdp2-compiled"}
EXPERT_PEERS = dict.fromkeys(["fsdp2-compiled", "zcompile", "zcompile-exchange"], "fsdp2-compiled")
ARCHITECTURES = ("llama", "gpt2", "qwen3")
WARM_UP, STEPS = 5, 15


def build(architecture: str, layers: int):
    import transformers

    if architecture == "gpt2":
        quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
        sizes = {"n_embd": 64, "n_inner": 128, "n_head": 4, "n_layer": layers, "n_positions": 64}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=256, use_cache=False, **sizes, **quiet))
        model.loss_type = "ForCausalLM"  # unset, it causes a log message, which breaks the graph
        return model
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": layers}
    if architecture == "qwen3_moe":
        experts = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 16}  # All get rows.
        config = transformers.Qwen3MoeConfig(vocab_size=256, use_cache=False, head_dim=16, **sizes, **experts)
        return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")
    if architecture == "qwen3":
        heads = {"num_key_value_heads": 2, "head_dim": 16}
        return transformers.Qwen3ForCausalLM(
            transformers.Qwen3Config(vocab_size=256, use_cache=False, **sizes, **heads)
        )
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))


def prepare(system: str, model, narrow: bool):
    import torch
    from systems import apply_fsdp2
    from torch.distributed.fsdp import MixedPrecisionPolicy

    import zcompile

    if system.startswith("fsdp2"):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if narrow else MixedPrecisionPolicy()
        return apply_fsdp2(model, "inductor" if system == "fsdp2-compiled" else None, mp_policy=policy)
    options = {"param_dtype": "bfloat16"} if narrow else {}
    options |= {"experts": "exchange"} if system == "zcompile-exchange" else {}
    if system == "zcompile-eager":
        return zcompile.shard(model, **options)
    return torch.compile(model, backend="zero3", options=options)


def one_process(system: str, architecture: str, layers: int, steps: int, narrow: bool) -> None:
    import torch
    import torch.distributed as dist

    import zcompile
    from zcompile import compat

    compat.distributed.register_fake_backend()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=8)
    model, tokens = build(architecture, layers), torch.arange(4)[None]
    began = time.perf_counter()
    run = prepare(system, model, narrow)
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, fused=True)
    for _ in range(steps):
        zcompile.comm_log.reset()
        start = time.process_time()
        run(input_ids=tokens, labels=tokens).loss.backward()
        middle = time.process_time()
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        end = time.process_time()
        agreements = zcompile.comm_log.summary().get("agreement", {}).get("count", 0)
        times = {"step": (end - start) * 1000, "update": (end - middle) * 1000, "so_far": time.perf_counter() - began}
        hand_over(times | {"agreements": agreements})


@contextlib.contextmanager
def warmed_up(system: str, architecture: str, layers: int = 32, timed: int = 0, narrow: bool = False) -> Iterator[Job]:
    """With no steps to be `timed`, it runs one, with an empty cache."""
    arguments = json.dumps([system, architecture, layers, WARM_UP + timed if timed else 1, narrow])
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers in the temporary folder.
        empty = {} if timed else {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "TMPDIR": folder}
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | empty
        with started(system, [sys.executable, __file__, "--one", arguments], environment) as job:
            job.step(WARM_UP if timed else 1)
            yield job


def steady(architecture: str, rounds: int, narrow: bool = False) -> None:
    peers = EXPERT_PEERS if architecture == "qwen3_moe" else PEERS
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(warmed_up(name, architecture, timed=rounds * STEPS, narrow=narrow))
            for name in peers
        }
        alternate(list(jobs.values()), rounds * STEPS)
    title = f"{architecture} under param_dtype" if narrow else architecture
    print(f"\n{title}: host time in ms, against eager FSDP2, and for zcompile against compiled FSDP2")
    for system, job in jobs.items():
        line = f"{system:16}"
        for key, part in (("step", "whole step"), ("update", "clipping and the optimizer")):
            own, peer = (by_round(one, key, rounds, STEPS) for one in (job, jobs[peers[system]]))
            line += f"  {part} {statistics.median(own):5.1f}, {ratio(own, peer)}"
        print(f"{line}  agreements {job.steps[-1]['agreements']}", flush=True)


def first_step(architecture: str, rounds: int) -> None:
    def seconds(system: str, layers: int) -> float:
        with warmed_up(system, architecture, layers) as job:
            return job.steps[0]["so_far"]

    cases = (("fsdp2-compiled", 32), ("zcompile", 32), ("zcompile", 4))
    runs = [[seconds(*case) for case in cases] for _ in range(rounds)]
    peer, deep, shallow = zip(*runs)
    print(f"\n{architecture}: sharding and the first step, with an empty cache")
    for (system, layers), times in zip(cases, (peer, deep, shallow)):
        print(f"{system:16}{layers:3} layers {statistics.median(times):6.1f} s")
    print(f"against FSDP2: {ratio(deep, peer)}; 32 layers against 4: {ratio(deep, shallow)}", flush=True)


def main() -> None:
    measures = {"steady": steady, "param-dtype": functools.partial(steady, narrow=True), "first": first_step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measures", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--architectures", nargs="+", choices=[*ARCHITECTURES, "qwen3_moe"], default=ARCHITECTURES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        return one_process(*args.one)
    for name in args.measures:
        for architecture in args.architectures:
            measures[name](architecture, args.rounds)


if __name__ == "__main__":
    main()
