"""What a step costs the host, and how long the first one takes, beside FSDP2.

Each measurement is one process, which is rank 0 of 8 on torch's fake process group. Its model is so thin that compute
vanishes, and nothing is sent, so the time is Python's and the dispatcher's.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from ratios import ratio

SYSTEMS = ("fsdp2", "fsdp2-compiled", "zcompile-eager", "zcompile")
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
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))


def prepare(system: str, model):
    import torch
    from systems import apply_fsdp2

    import zcompile

    if system.startswith("fsdp2"):
        return apply_fsdp2(model, "inductor" if system == "fsdp2-compiled" else None)
    return zcompile.shard(model) if system == "zcompile-eager" else torch.compile(model, backend="zero3")


def one_process(system: str, architecture: str, layers: int, steps: int) -> dict:
    import torch
    import torch.distributed as dist

    import zcompile
    from zcompile import compat

    compat.register_fake_backend()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=8)
    model, tokens, rows = build(architecture, layers), torch.arange(4)[None], []
    began = time.perf_counter()
    run = prepare(system, model)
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
        rows.append((end - start, end - middle, time.perf_counter() - began))
    step, update, _ = map(statistics.median, zip(*rows[WARM_UP:] or rows))
    agreements = zcompile.comm_log.summary().get("agreement", {}).get("count", 0)
    return {"step": step * 1000, "update": update * 1000, "first": rows[0][2], "agreements": agreements}


def measure(system: str, architecture: str, layers: int = 32, cold: bool = False) -> dict:
    arguments = json.dumps([system, architecture, layers, 1 if cold else WARM_UP + STEPS])
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers in the temporary folder.
        empty = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "TMPDIR": folder} if cold else {}
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | empty
        command = [sys.executable, __file__, "--one", arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{system} failed:\n{done.stderr[-6000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def steady(architecture: str, rounds: int) -> None:
    runs = [{system: measure(system, architecture) for system in SYSTEMS} for _ in range(rounds)]
    print(f"\n{architecture}: host time in ms, and against eager FSDP2")
    for system in SYSTEMS:
        line = f"{system:16}"
        for key, title in (("step", "whole step"), ("update", "clipping and the optimizer")):
            own, peer = ([run[name][key] for run in runs] for name in (system, "fsdp2"))
            line += f"  {title} {statistics.median(own):4.0f}, {ratio(own, peer)}"
        print(f"{line}  agreements {runs[-1][system]['agreements']}", flush=True)


def first_step(architecture: str, rounds: int) -> None:
    cases = (("fsdp2-compiled", 32), ("zcompile", 32), ("zcompile", 4))
    runs = [
        [measure(system, architecture, layers, cold=True)["first"] for system, layers in cases] for _ in range(rounds)
    ]
    peer, deep, shallow = zip(*runs)
    print(f"\n{architecture}: sharding and the first step, with an empty cache")
    for (system, layers), seconds in zip(cases, (peer, deep, shallow)):
        print(f"{system:16}{layers:3} layers {statistics.median(seconds):6.1f} s")
    print(f"against FSDP2: {ratio(deep, peer)}; 32 layers against 4: {ratio(deep, shallow)}", flush=True)


def main() -> None:
    measures = {"steady": steady, "first": first_step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measures", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--architectures", nargs="+", choices=["llama", "gpt2"], default=["llama", "gpt2"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        return print(json.dumps(one_process(*args.one)))
    for name in args.measures:
        for architecture in args.architectures:
            measures[name](architecture, args.rounds)


if __name__ == "__main__":
    main()
