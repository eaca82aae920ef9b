"""Training scripts for mixtures of experts, which run on the CPU, on GPUs and under the simulator."""

import torch

from support.models import VOCABULARY
from support.published import expert_model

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
