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


_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_n_groups": 1, "mamba_chunk_size": 4}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
HYBRIDS = {
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 8},
    "qwen3_5_text": _DELTA,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 32},
    "granitemoehybrid": _MAMBA2
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
    | {"mamba_d_state": 4, "use_mamba_kernels": False},
    "nemotron_h": {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "mamba_num_heads": 4, "mamba_head_dim": 8}
    | {"ssm_state_size": 4, "n_groups": 1, "chunk_size": 4},
    "minimax": {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 2, "intermediate_size": 8},
}
