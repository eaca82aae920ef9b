"""Trainer's background saves write what its foreground saves do, and a kill at any moment leaves one that resumes."""

import itertools
import json
import os
import random
import signal
import threading
import time
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from support import preempted
from support.jobs import assert_same
from support.models import VOCABULARY, llama
from support.ranks import Pool, on_ranks, run_on
from support.trainers import EAGER, arguments, launched, padded, sequences
from transformers.trainer_utils import get_last_checkpoint

from zcompile.checkpoint import writing
from zcompile.errors import CheckpointError
from zcompile.integrations.transformers import Trainer

SAVING = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "eval_strategy": "no"}


def mixtral():
    """transformers converts its experts' keys as it saves."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, num_key_value_heads=2, num_local_experts=3, **sizes)
    return transformers.MixtralForCausalLM(config)


MODELS = {
    "tied": lambda: llama(num_hidden_layers=1, tie_word_embeddings=True),
    "experts": mixtral,
    "adapters": lambda: peft.get_peft_model(llama(num_hidden_layers=1), peft.LoraConfig(task_type="CAUSAL_LM")),
}


def contents(folder):
    found = {path.name: None for path in folder.iterdir()}
    found |= {path.name: safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")}
    return found | {"step": json.loads((folder / "trainer_state.json").read_text())["global_step"]}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("kind", "only_model"), [("tied", True), ("experts", False), ("adapters", False)])
@on_ranks(3)
def test_training_goes_on_during_a_save_which_holds_the_weights_of_its_own_step(kind, only_model, tmp_path):
    has_gone_on, write = threading.Event(), writing.write

    class Release(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 4:
                assert not (tmp_path / "True/checkpoint-2/trainer_state.json").exists()
                dist.barrier()
                has_gone_on.set()

    def held_back(*args):
        assert threading.current_thread() is threading.main_thread() or has_gone_on.wait(60)
        return write(*args)

    for background in (False, True):
        with launched(), mock.patch.object(writing, "write", held_back):
            has_gone_on.clear()
            torch.manual_seed(0)
            saving = {"save_strategy": "steps", "save_steps": 2, "save_only_model": only_model}
            args = arguments(tmp_path / str(background), **saving)
            own = {"zcompile": EAGER, "background_saves": background, "callbacks": [Release()]}
            Trainer(MODELS[kind](), args, padded, sequences(60), **own).train()
    for name in ("checkpoint-2", "checkpoint-4"):
        assert_same(contents(tmp_path / "True" / name), contents(tmp_path / "False" / name))


def train_for_ever(folder):
    resumes = any(folder.glob("*/trainer_state.json")) and get_last_checkpoint(folder)  # As the stock scripts do.
    preempted.hugging_face(folder, 10**4, resumes, True, dataloader_num_workers=0, **SAVING)


def newest_step(folder):
    return max((int(path.parent.name[11:]) for path in folder.glob("checkpoint-*/trainer_state.json")), default=0)


def resumes_exactly(folder, last):
    resumed = preempted.hugging_face(folder, last, True, dataloader_num_workers=0, **SAVING)
    assert_same(resumed, preempted.hugging_face(folder / "unbroken", last, False, **SAVING))


@pytest.mark.parametrize("kills", [2, pytest.param(30, marks=pytest.mark.exhaustive)])
def test_a_kill_at_any_moment_leaves_a_checkpoint_with_a_limit_of_one(kills, tmp_path):
    rng, newest = random.Random(0), 0
    for _ in range(kills):
        pool = Pool(2)
        try:
            pool.start(train_for_ever, folder=tmp_path)
            while not (tmp_path / f"checkpoint-{newest + 2}").exists():
                assert (fault := pool.outcome(0, 0.005)).startswith("no answer"), fault
            time.sleep(rng.random() / 3)
            os.kill(rng.choice(pool.processes).pid, signal.SIGKILL)
            time.sleep(rng.random() / 20)
        finally:
            pool.close()
        assert newest_step(tmp_path) > newest
        newest = newest_step(tmp_path)
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"checkpoint-{newest}")
    run_on(2, resumes_exactly, folder=tmp_path, last=newest + 2)


@pytest.mark.oldest
@on_ranks(2)
def test_a_failed_background_save_is_raised_on_all_ranks_and_deletes_nothing(tmp_path):
    saves, write_own = itertools.count(1), writing._write_own

    def full_disk(*args):
        if next(saves) == 2 and dist.get_rank():
            raise OSError("The disk is full.")
        write_own(*args)

    with mock.patch.object(writing, "_write_own", full_disk), pytest.raises(CheckpointError, match="disk is full"):
        preempted.hugging_face(tmp_path, 2, False, True, **SAVING)
    assert newest_step(tmp_path) == 1


@on_ranks(2)
def test_a_checkpoint_that_a_killed_save_had_set_aside_comes_back_and_a_url_is_refused(tmp_path):
    preempted.hugging_face(tmp_path, 1, False, **SAVING)
    if dist.get_rank() == 0:
        (tmp_path / "checkpoint-1").rename(tmp_path / ".replaced-0123abcd-1")
        (tmp_path / "checkpoint-1").mkdir()
    resumes_exactly(tmp_path, 2)
    with launched(), pytest.raises(ValueError, match="output_dir must be a local folder"):
        Trainer(llama(), arguments("s3://bucket/run"))


@on_ranks(2)
def test_with_a_disk_on_each_host_none_deletes_a_checkpoint_before_all_have_the_next(tmp_path):
    disk, rotate = tmp_path / f"host{dist.get_rank()}", transformers.trainer.rotate_checkpoints
    write_state, finished_at_rotation = transformers.TrainerState.save_to_json, []

    def write_late(state, path):
        time.sleep(0.3 * dist.get_rank())
        write_state(state, path)

    def watch(*args, **kwargs):
        step = max(int(path.name.partition("-")[2]) for path in disk.glob("checkpoint-*"))
        finished_at_rotation.append(len(list(tmp_path.glob(f"host*/checkpoint-{step}/trainer_state.json"))))
        rotate(*args, **kwargs)

    unbroken = preempted.hugging_face(tmp_path / "unbroken", 3, False, eval_strategy="no")
    with (
        # Each rank is the first of its host, and so saves.
        mock.patch.object(transformers.TrainingArguments, "local_process_index", 0),
        mock.patch.object(transformers.TrainerState, "save_to_json", write_late),
        mock.patch.object(transformers.trainer, "rotate_checkpoints", watch),
    ):
        preempted.hugging_face(disk, 2, False, save_on_each_node=True, **SAVING)
        assert finished_at_rotation == [2, 2]
        assert_same(preempted.hugging_face(disk, 3, True, save_on_each_node=True, **SAVING), unbroken)
    assert [path.name for path in disk.glob("checkpoint-*")] == ["checkpoint-3"]
