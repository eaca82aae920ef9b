"""The workloads. The reference is a 34M-parameter Llama in fp32 on 2 x 128 tokens a rank; the others vary it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

PRETRAINED = "openai-community/gpt2"
_COMMON = {"vocab_size": 8192, "tie_word_embeddings": False, "use_cache": False}


def llama(hidden: int = 512, mlp: int = 1408, layers: int = 8) -> torch.nn.Module:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=hidden // 64, **sizes, **_COMMON))


def checkpointed() -> torch.nn.Module:
    model = llama()
    model.gradient_checkpointing_enable()
    return model


def with_graph_breaks() -> torch.nn.Module:
    model = llama()
    for block in model.model.layers:
        block.mlp.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    return model


def experts(count: int = 8) -> torch.nn.Module:
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_hidden_layers": 6, "head_dim": 64}
    counts = {"num_attention_heads": 8, "num_key_value_heads": 8, "num_experts": count, "num_experts_per_tok": 2}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **counts, **_COMMON))


def hybrid() -> torch.nn.Module:
    """LFM2 at the reference's sizes. Six of its eight blocks have a short convolution in place of attention."""
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8, "block_auto_adjust_ff_dim": False}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "full_attn_idxs": [3, 7]}
    return transformers.Lfm2ForCausalLM(transformers.Lfm2Config(**sizes, **heads, **_COMMON))


def pretrained() -> torch.nn.Module:
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}  # compilers draw other masks, so losses would differ
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, use_cache=False, **quiet)
    model.loss_type = "ForCausalLM"  # unset, it causes a log message, which breaks the graph
    return model


def lora() -> torch.nn.Module:
    import peft

    config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(pretrained(), config)
    model.gradient_checkpointing_enable()
    return model


@dataclass(frozen=True)
class Workload:
    make: Callable[[], torch.nn.Module] = llama
    batch: tuple[int, int] = (2, 128)
    micro_batches: int = 1
    lr: float = 3e-4

    def build_model(self) -> torch.nn.Module:
        torch.manual_seed(0)
        return self.make().train()

    def build_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=self.lr, fused=True)

    def batches(self, rank: int, count: int) -> list[torch.Tensor]:
        """Tokens from a small part of the vocabulary, so that the loss falls fast and a wrong gradient shows in it."""
        generator = torch.Generator().manual_seed(rank)
        return [torch.randint(0, 256, (self.micro_batches, *self.batch), generator=generator) for _ in range(count)]


WORKLOADS = {
    "reference": Workload(),
    "checkpointing": Workload(checkpointed),
    "graph-breaks": Workload(with_graph_breaks),
    "experts": Workload(experts),
    **{f"32-experts-{n}": Workload(lambda: experts(32), batch=(n // 128, 128)) for n in (128, 1024, 2048)},
    "micro-batches": Workload(micro_batches=4),
    "small-batch": Workload(batch=(1, 64)),
    "few-tokens": Workload(batch=(1, 4)),  # for bfloat16, which most CPUs compute very slowly
    "large": Workload(lambda: llama(1024, 2816, 12)),
    "pretrained": Workload(pretrained, lr=3e-5),
    "lora": Workload(lora, lr=1e-3),
}
