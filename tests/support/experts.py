"""Training scripts for mixtures of experts, which run on the CPU, on GPUs and under the simulator."""

from unittest import mock

import torch

from support.models import VOCABULARY
from support.published import expert_model
from zcompile.parallel.experts import exchange

ARCHITECTURES = ["qwen3_moe", "gpt_oss", "mixtral", "deepseek_v3"]
EXPERTS = 12  # This divides among 2, 3 and 4 ranks.


def loss_of(trial, run, length=None, **arguments):
    """The ranks' batches have different lengths, unless `length` is given."""
    batch = torch.randint(VOCABULARY, (2, length or 5 + trial.rank), generator=trial.generator).to(trial.device)
    return run(input_ids=batch, labels=batch, **arguments).loss


def train(trial, model, loss, steps=3):
    """Under SGD, unlike Adam, a gradient that is too large by a constant factor shows in the weights."""
    trained = torch.nn.ParameterList(param for param in model.parameters() if param.requires_grad)
    optimizer = torch.optim.SGD(trained, 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        if (value := loss(step)) is not None:
            value.backward()
        trial.sync(trained)
        trial.see(torch.nn.utils.clip_grad_norm_(trained, 1.0))
        optimizer.step()
    trial.see_model(trained)


def fit(trial, model=None, steps=3, **arguments):
    model = (model or expert_model("qwen3_moe", EXPERTS)).train()
    run = trial.prepare(model)
    train(trial, model, lambda _: loss_of(trial, run, **arguments), steps)
    return model


def route_all_to(model, expert):
    """Send both choices of every token to one expert."""
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, args: (args[0], args[1] * 0 + expert, args[2]))
    return model


def fit_with_a_skipped_layer(trial, model, layer):
    """In a replayed pass, the second rank ends its backward pass at `layer`, and later skips `layer` altogether.

    Both times it must still compute for the other ranks.
    """
    run = trial.prepare(model.train())
    usual = layer._compiled_call_impl or layer._call_impl
    odd = {3: lambda hidden, **kwargs: usual(hidden.detach(), **kwargs), 7: lambda hidden, **_: hidden}

    def loss(step):
        with mock.patch.object(layer, "_compiled_call_impl", odd.get(step, usual) if trial.rank == 1 else usual):
            return loss_of(trial, run, 6)

    with mock.patch.object(exchange._Exchange, "run", autospec=True, side_effect=exchange._Exchange.run) as exchanges:
        train(trial, model, loss, steps=8)
    without_rows = {bool(call.args[0]._task.wanted) for call in exchanges.call_args_list if call.args[1] is None}
    assert without_rows == ({False, True} if trial.rank == 1 and trial.path != "whole" else set()), without_rows
