"""Models and batches for sequence parallelism. No head count or length divides among the ranks."""

import torch

from support.models import VOCABULARY, gpt2

LENGTH = 13


def language_model(kind, **changes):
    import transformers

    if kind == "gpt2":
        return gpt2(n_embd=20, n_head=5, **changes)
    sizes = {"hidden_size": 16, "intermediate_size": 37, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    own = {
        "llama": {"num_attention_heads": 2, "num_key_value_heads": 1},
        "mistral": {"num_attention_heads": 10, "num_key_value_heads": 2, "sliding_window": 4},
        "qwen3_moe": {"num_attention_heads": 6, "num_key_value_heads": 3, **experts},
    }.get(kind, {"num_attention_heads": 4, "num_key_value_heads": 2})
    config = transformers.AutoConfig.for_model(
        kind,
        **sizes | {"head_dim": 4, "initializer_range": 0.3, "pad_token_id": 0, "eos_token_id": None} | own | changes,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def batch(trial, size, step=0, style="plain", length=LENGTH):
    """The same for each group of `size` ranks."""
    generator = torch.Generator().manual_seed(100 * step + trial.rank // size)
    tokens = torch.randint(1, VOCABULARY, (2, length), generator=generator)
    given = {"input_ids": tokens, "labels": tokens.clone()}
    if style == "padded":
        mask = given["attention_mask"] = torch.ones_like(tokens)
        mask[0, :5] = mask[1, -6:] = 0
        given["labels"][mask == 0] = given["labels"][0, 5] = -100
    elif style == "packed":
        given |= {"position_ids": torch.cat([torch.arange(5), torch.arange(length - 5)])[None], "use_cache": False}
    elif style == "prompted":  # only the last rank has a label
        given["labels"][:, :-1] = -100
    return {name: value.to(trial.device) if torch.is_tensor(value) else value for name, value in given.items()}


def train_on_every_style(trial, kind, size, **changes):
    model, styles = language_model(kind, **changes), ("plain", "padded", "packed", "prompted")
    run = trial.prepare(model)

    def loss(step):
        trial.see(value := run(**batch(trial, size, step, styles[step])).loss)
        return value

    trial.train(model, loss, steps=len(styles))
    return model
