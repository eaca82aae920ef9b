"""How long a Trainer's save blocks training, in the foreground and in the background, for a Llama of 110M parameters.

Run it under torchrun: `torchrun --nproc-per-node=2 benchmarks/background_saves.py FOLDER`. It needs 5 GB there.
"""

import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import transformers
from turns import ratio

from zcompile.integrations.transformers import Trainer

SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 12}
ROUNDS = 3
STEPS_BETWEEN = 8  # A background save ends within these, as it would between a real job's saves.


class Timed(Trainer):
    """It alternates the two kinds of save, and notes the slowest rank's time for each save and each step."""

    def _save_checkpoint(self, *args):
        self._background_saves = len(self.blocked[False]) > len(self.blocked[True])
        dist.barrier()
        start = time.perf_counter()
        super()._save_checkpoint(*args)
        dist.barrier()
        self.blocked[self._background_saves].append(time.perf_counter() - start)

    def training_step(self, *args):
        is_saving = bool(self._running_save) and not self._running_save._future.done()
        start = time.perf_counter()
        loss = super().training_step(*args)
        self.passes[is_saving].append(time.perf_counter() - start)
        return loss


def main(folder: str) -> None:
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32000, use_cache=False, **SIZES))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32000, (1000, 64))]
    saving = {"max_steps": 2 * ROUNDS * STEPS_BETWEEN, "save_steps": STEPS_BETWEEN, "save_total_limit": 1}
    args = transformers.TrainingArguments(
        folder, use_cpu=True, per_device_train_batch_size=1, disable_tqdm=True, logging_strategy="no", **saving
    )
    trainer = Timed(model, args, train_dataset=rows, zcompile={"compiler": None})
    trainer.blocked, trainer.passes = {False: [], True: []}, {False: [], True: []}
    trainer.train()
    if dist.get_rank() == 0:
        for name, seconds in (("foreground", trainer.blocked[False]), ("background", trainer.blocked[True])):
            print(f"A {name} save blocks for {statistics.median(seconds):.2f} s")
        print("Background against foreground:", ratio(trainer.blocked[True], trainer.blocked[False]))
        slowdown = statistics.median(trainer.passes[True]) / statistics.median(trainer.passes[False])
        print(f"Forward and backward take {slowdown:.2f}x as long while a save runs")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as own:
        first = [own]
        dist.broadcast_object_list(first)
        main(first[0])
        dist.barrier()
    dist.destroy_process_group()
