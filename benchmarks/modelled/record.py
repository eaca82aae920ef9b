"""Records one steady training step of each job, as the first rank of a fake process group on the hollow device.

It runs on the stand-in device, with a folder and a JSON list of jobs as its arguments.
"""

import functools
import json
import logging
import multiprocessing
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from modelled import hollow, log, systems
from modelled.jobs import GPUS_PER_HOST, LONGEST_SEQUENCE, Job
from modelled.replay import CLUSTERS, H100, Cluster
from zcompile import compat
from zcompile.comm import calibrate, choice, transport
from zcompile.planning.trace import HardwareProfile
from zcompile.runtime import startup

_FLOAT32_FLOPS = 50e12
_MOST_STEPS = 12


def flash(module, query, key, value, mask, scaling=None, **_):
    """What `scaled_dot_product_attention` picks on a GPU, after autocast's casts. The CPU build would not fuse it."""
    assert mask is None
    arguments = (query.to(value.dtype), key.to(value.dtype), value, 0.0, True)
    result = torch.ops.aten._scaled_dot_product_flash_attention(*arguments, scale=scaling)[0]
    return result.transpose(1, 2).contiguous(), None


def imitate_cluster(cluster: Cluster) -> None:
    """zcompile then takes NCCL's branch, sees the cluster's hosts, and finds what it would measure there."""
    link = cluster.between_hosts or cluster.within_host
    choice.transport_for = lambda group, *_: transport.NativeTransport(group)
    startup.per_host = lambda *_: GPUS_PER_HOST
    bandwidth = link.bandwidth * cluster.ranks / (cluster.ranks - 1)
    profile = HardwareProfile(link.latency, bandwidth, _FLOAT32_FLOPS, H100.memory, H100.matmul / _FLOAT32_FLOPS)
    calibrate.measure = lambda *_: profile
    compat.distributed.register_fake_backend()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=cluster.ranks)


def record(job: Job, folder: Path) -> None:
    imitate_cluster(CLUSTERS[job.cluster])
    transformers.AttentionInterface.register("sdpa", flash)
    model = systems.build(job)
    log.note_weights(model)
    train = systems.training_step(model, job)
    length = min(job.tokens, LONGEST_SEQUENCE)
    batch = torch.zeros(job.tokens // length, length, dtype=torch.long, device="cuda")

    def step() -> list[tuple]:
        log.ENTRIES.clear()
        train(batch, log.add_phase)
        return [(entry["kind"], entry["stream"], entry.get("op"), entry.get("bytes")) for entry in log.ENTRIES]

    # zcompile plans after its first step, and its ranks agree on whole passes once two steps have been alike.
    least_steps = 5 if job.words[0] == "zcompile" else 2
    shapes = [step() for _ in range(least_steps)]
    while shapes[-1] != shapes[-2]:
        if len(shapes) == _MOST_STEPS:
            raise RuntimeError(f"No two steps of {job} were alike.")
        shapes.append(step())
    partial = folder / f"{job.file_name}.part"
    partial.write_text(json.dumps(log.ENTRIES))
    partial.rename(folder / job.file_name)


def main() -> None:
    hollow.install()
    for library in ("torchao", "torch.utils._pytree", "torch._logging", "zcompile"):  # They would bury the progress.
        logging.getLogger(library).setLevel(logging.ERROR)
    transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM  # noqa: B018  (They are loaded before forking.)
    for job in (Job(*fields) for fields in json.loads(sys.argv[2])):
        process = multiprocessing.get_context("fork").Process(target=functools.partial(record, job, Path(sys.argv[1])))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"Could not record {job}.")
        print(f"Recorded {job.file_name}", file=sys.stderr)


if __name__ == "__main__":
    main()
