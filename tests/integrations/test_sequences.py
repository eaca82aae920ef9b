"""Trainers whose ranks split sequences, against the stock ones on as many processes as there are groups."""

import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from datasets import Dataset
from support.ranks import run_on
from support.reference import count
from support.sequences import language_model
from support.trainers import EAGER, arguments, assert_alike, launched, outcome, padded, sequences, texts, tokenizer

import zcompile
from zcompile.integrations.accelerate import Accelerator
from zcompile.integrations.transformers import TrainerMixin

CONFIG = {"train_batch_size": "auto", "sequence_parallel_size": 2, "zcompile": {"activations": "auto"}}


def model(kind="mistral", **changes):
    torch.manual_seed(0)
    return language_model(kind, **changes)


def finished(stock, options, **given):
    kind = stock if options is None else type("Sharded", (TrainerMixin, stock), {})
    trainer = kind(**given, **{} if options is None else {"zcompile": options})
    zcompile.comm_log.reset()
    trainer.train()
    assert bool(count("sequence")) == (options is not None)
    last = {key: value for line in trainer.state.log_history for key, value in line.items()}
    counted = ("epoch", "num_input_tokens_seen", "num_tokens", "mean_token_accuracy", "eval_seen", "total_flos")
    facts = {key: torch.tensor(float(last[key])) for key in counted if key in last}
    return outcome(trainer) | facts | {"batch": torch.tensor(trainer.get_total_train_batch_size(trainer.args))}


def trainer(folder, options, average=True, metrics=True):
    changes = {"eval_strategy": "steps", "eval_steps": 2, "include_num_input_tokens_seen": True, "max_steps": 6}
    args = arguments(folder, average_tokens_across_devices=average, **changes)
    data = {"data_collator": padded, "train_dataset": sequences(36), "eval_dataset": sequences(7, seed=1)}
    measure = (lambda found: {"seen": len(found.label_ids) + found.predictions[:, 0].sum()}) if metrics else None
    return finished(transformers.Trainer, options, model=model(), args=args, compute_metrics=measure, **data)


def trainer_that_counts_alone(folder, options):
    return trainer(folder, options, average=False, metrics=False)


def sft(folder, options):
    data, args = Dataset.from_dict({"text": texts(32, 0)}), arguments(folder, trl.SFTConfig)
    given = {"processing_class": tokenizer(), "args": args, "train_dataset": data}
    return finished(trl.SFTTrainer, options, model=model("qwen3_moe", router_aux_loss_coef=0.5), **given)


def accelerated(folder, options):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True) if options is None else Accelerator(cpu=True, zcompile=options)
    net, loader = model(), torch.utils.data.DataLoader(sequences(15), 2, collate_fn=padded)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    loader, run, optimizer, schedule = accelerator.prepare(loader, net, optimizer, schedule)
    samples, names = 0, []
    for given in loader:
        accelerator.backward(run(**given).loss)
        for step in (optimizer.step, schedule.step, optimizer.zero_grad):
            step()
        samples += accelerator.reduce(torch.tensor(len(given["labels"])))
        names += accelerator.gather_for_metrics(["a", "b"])
    return zcompile.full_state_dict(net) | {"samples": samples, "names": torch.tensor(len(names))}


def engine(folder, options):
    net, data = model(), sequences(16)
    config = {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
    }
    config |= {"compile": {"deepcompile": False}} | ({} if options is None else CONFIG | {"train_batch_size": 8})
    run, _, loader, _ = zcompile.initialize(model=net, training_data=data, collate_fn=padded, config=config)
    for given in loader:
        run.backward(run(**given).loss)
        run.step()
    assert run.global_steps == 2 and ("Blocks'" in str(zcompile.explain(net, None))) == (options is not None)
    return zcompile.full_state_dict(net)


def _on_groups(job, folder, options):
    with launched():
        found = globals()[job](folder, options)
    if options is not None:
        assert_alike(found, torch.load(folder / "expected.pt"), 2e-4)
    elif not dist.get_rank():
        torch.save(found, folder / "expected.pt")


@pytest.mark.rotated(4)
@pytest.mark.parametrize(
    ("job", "options"),
    [
        ("trainer", EAGER | {"sequence_parallel": 2}),
        ("trainer_that_counts_alone", CONFIG | {"compile": {"deepcompile": False}, "zcompile": {"tile_tokens": 2}}),
        ("sft", EAGER | {"sequence_parallel": 2}),
        pytest.param("sft", {"sequence_parallel": 2, "compiler": "aot_eager"}, marks=pytest.mark.exhaustive),
        ("accelerated", EAGER | {"sequence_parallel": 2}),
        ("engine", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_two_groups_of_two_train_as_two_processes(job, options, tmp_path):
    run_on(2, _on_groups, job=job, folder=tmp_path, options=None)
    run_on(4, _on_groups, job=job, folder=tmp_path, options=options)
