"""Three training loops with data workers and dropout. Each trains until step `last` or until it is told to stop."""

import contextlib
import multiprocessing
import time

import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

import zcompile
from support.models import WIDTH, Blocks, llama
from support.trainers import EAGER, arguments, launched, padded, sequences
from zcompile.integrations.lightning import ZCompileStrategy
from zcompile.integrations.transformers import Trainer
from zcompile.stopping import signals

EPOCH = 6  # This many micro-batches, and half as many steps.


def announce(folder):
    """Say that this rank is training, and so can be signalled."""
    folder.mkdir(exist_ok=True)
    (folder / f"training-{dist.get_rank()}").touch()


class Rows:
    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.randn(WIDTH, generator=torch.Generator().manual_seed(index))


def rows_from(first, last):
    indices = [[dist.get_rank() + 10 * number] for number in range(first, last)]
    return DataLoader(
        Rows(), batch_sampler=indices, num_workers=1, generator=torch.Generator(), multiprocessing_context="fork"
    )


def plain_loop(folder, last, resumes):
    torch.manual_seed(0)
    model = zcompile.shard(Blocks(dropout=0.2))
    optimizer = torch.optim.AdamW(model.parameters())
    step = zcompile.load_checkpoint(folder, model, optimizer) if resumes else 0
    with signals.listening([]):  # A script would keep its handlers, but this process runs other tests afterwards.
        while step < last and not zcompile.stop_requested():
            for number, batch in enumerate(rows_from(2 * step, 2 * min(last, (step // 3 + 1) * 3))):
                announce(folder)
                model(batch).square().mean().backward()
                if number % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                    step += 1
                    if zcompile.stop_requested():
                        zcompile.save_checkpoint(folder, model, optimizer, step)
                        break
    return step, zcompile.full_state_dict(model)


def hugging_face(folder, last, resumes, background_saves=False, **changes):
    class Announce(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            announce(folder)

    usual = {"enable_jit_checkpoint": True, "dataloader_num_workers": 1, "lr_scheduler_type": "constant"}
    multiprocessing.set_start_method("fork", force=True)  # A pool's rank has inherited "forkserver".
    usual |= {"eval_strategy": "epoch", "log_level": "error", "logging_strategy": "no", "max_steps": last}
    with launched():
        torch.manual_seed(0)
        model = llama(num_hidden_layers=1, attention_dropout=0.2)
        data = sequences(2 * EPOCH * dist.get_world_size())
        args = arguments(folder, **usual | changes)
        own = {"zcompile": EAGER, "background_saves": background_saves}
        trainer = Trainer(model, args, padded, data, data[:4], callbacks=[Announce()], **own)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resumes)
        return trainer.state.global_step, zcompile.full_state_dict(model)


class Started(LightningEnvironment):
    """The test's ranks, which are running already."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


class Resumable:
    """Lightning resumes in the middle of an epoch only with a loader that has a state."""

    done = 0

    def __len__(self):
        return EPOCH

    def __iter__(self):
        for batch in rows_from(self.done, (self.done // EPOCH + 1) * EPOCH):
            self.done += 1
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Lit(lightning.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.net, self.folder = Blocks(dropout=0.2), folder

    def training_step(self, batch):
        announce(self.folder)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def lightning_fit(folder, last, resumes, environment=Started):
    torch.manual_seed(0)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=ZCompileStrategy(compiler=None, cluster_environment=environment()),
        max_steps=last,
        accumulate_grad_batches=2,
        default_root_dir=folder,
        **quiet,
    )
    with contextlib.suppress(SystemExit):
        trainer.fit(module := Lit(folder), Resumable(), ckpt_path="hpc" if resumes else None)
    return trainer.global_step, zcompile.full_state_dict(module)


LOOPS = {"plain": plain_loop, "trainer": hugging_face, "lightning": lightning_fit}
