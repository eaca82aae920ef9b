"""Hugging Face's trainers on a pool's ranks: their environment, their data, and what they log."""

import contextlib
import os
import random
from unittest import mock

import tokenizers
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState

import zcompile
from support.models import VOCABULARY
from support.reference import patient

EAGER = {"compiler": None, "transport": "collective"}


@contextlib.contextmanager
def launched():
    """What torchrun would have set. It also serves as a decorator."""
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    transformers.logging.disable_progress_bar()
    with mock.patch.dict(os.environ, variables | {"MASTER_ADDR": "127.0.0.1"}), patient():
        try:
            yield
        finally:
            forget_accelerate()


def forget_accelerate():
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    """Adam's epsilon is large, so that it does not blow up the rounding of tiny gradients."""
    usual = {
        **{"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "logging_steps": 1},
        **{"max_steps": 4, "learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.5},
        **{"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2},
        "save_strategy": "no",
    }
    return kind(str(folder), **usual | changes)


def sequences(count, seed=0):
    rng = random.Random(seed)
    return [{"input_ids": [rng.randrange(2, VOCABULARY) for _ in range(rng.randrange(3, 12))]} for _ in range(count)]


def padded(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": tokens.where(tokens > 0, -100)}


def tokenizer():
    words = {"<pad>": 0, "<end>": 1} | {f"w{number}": number for number in range(2, VOCABULARY)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<end>")


def texts(count, seed):
    return ["".join(f" w{token}" for token in row["input_ids"]) + " " for row in sequences(count, seed)]


def outcome(trainer):
    """The logged curves, and the weights."""
    curves = {
        key: torch.tensor([line[key] for line in trainer.state.log_history if key in line])
        for key in ("loss", "grad_norm", "learning_rate", "eval_loss")
    }
    assert len(curves["loss"]) > 1
    return curves | zcompile.full_state_dict(trainer.model)


def assert_alike(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
