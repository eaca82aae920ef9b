"""The reference workload: a 34M-parameter Llama in fp32, 2 x 128 tokens a rank."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

BATCH, LENGTH, VOCABULARY = 2, 128, 8192


def build_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=8,
        num_attention_heads=8,
        vocab_size=VOCABULARY,
        tie_word_embeddings=False,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def build_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)


def batches(rank: int, count: int) -> list[torch.Tensor]:
    """Tokens from a small part of the vocabulary, so that the loss falls fast and a wrong gradient shows in it."""
    generator = torch.Generator().manual_seed(rank)
    return [torch.randint(0, 256, (BATCH, LENGTH), generator=generator) for _ in range(count)]
