"""What a modelled job is made of. This file imports no torch, so the tables can be printed without the stand-in."""

from typing import NamedTuple

GPUS_PER_HOST = 8
LONGEST_SEQUENCE = 8192  # A job with more tokens has several sequences.


def _sizes(hidden: int, mlp: int, layers: int, heads: int, vocabulary: int, **others: object) -> dict[str, object]:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": heads // 4, "use_cache": False} | others


# For each model, transformers' name for its architecture and the arguments of its config.
MODELS = {
    "llama-8b": ("llama", _sizes(4096, 14336, 32, 32, 128256, tie_word_embeddings=False)),
    "qwen3-4b": ("qwen3", _sizes(2560, 9728, 36, 32, 151936, tie_word_embeddings=True, head_dim=128)),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        _sizes(2048, 6144, 48, 32, 151936, tie_word_embeddings=False, head_dim=128, num_key_value_heads=4)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    ),
    "llama-1b": ("llama", _sizes(2048, 8192, 16, 32, 32000, tie_word_embeddings=False)),  # `make gpu-check` runs it.
    "tiny": ("llama", _sizes(32, 64, 2, 4, 256, tie_word_embeddings=False)),
    "small": ("llama", _sizes(1024, 3584, 8, 8, 4096, tie_word_embeddings=False)),  # The tests count its launches.
}


class Job(NamedTuple):
    """One system on one workload. Weights are computed in bfloat16, and gradients are summed in float32.

    A system's name is "zcompile" or "fsdp2", followed by any of these words, each after a hyphen.

    - Both: `eager`, and `recompute`, which is `activations="auto"` or selective checkpointing.
    - zcompile: `min` is the least budget, and `autocast` is the user's own autocast in place of `param_dtype`.
      `exchange` is `experts="exchange"`.
    - FSDP2: `tuned` keeps weights until the backward pass, and `prefetch` also prefetches explicitly.
    """

    system: str
    tokens: int  # for each rank in one micro-batch
    cluster: str = "nvlink"
    micro_batches: int = 1
    model: str = "llama-8b"
    lora: bool = False
    budget_gib: int | None = None

    @property
    def words(self) -> list[str]:
        return self.system.split("-")

    @property
    def compiler(self) -> str:
        return "aot_eager" if self.model == "tiny" else "inductor"  # Interpreted Triton would take minutes.

    @property
    def layers(self) -> int:
        return MODELS[self.model][1]["num_hidden_layers"]

    @property
    def file_name(self) -> str:
        return f"{'_'.join(map(str, self))}.json"
