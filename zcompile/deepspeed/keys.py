"""This module says what each key of a DeepSpeed config means here. docs/deepspeed.md has the same table.

A key's rule parses its value and gives a *verdict*. "honoured" means that the key does what it does under DeepSpeed,
and "hint" that zcompile reaches the same goal in another way. "ignored" means that the key is off or cannot change the
result. "later" means that the value is "auto" and cannot be judged yet. "refused" means that the config cannot run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from zcompile.deepspeed.reading import Parser, anything, choice, dtype, flag, number, patterns, texts, whole

Verdict = Literal["honoured", "hint", "ignored", "later", "refused"]


class Rule(NamedTuple):
    parse: Parser
    judge: Callable[[Any], tuple[Verdict, str]]


def honoured(parse: Parser) -> Rule:
    return Rule(parse, lambda _: ("honoured", ""))


def ignored(note: str, parse: Parser = anything) -> Rule:
    return Rule(parse, lambda _: ("ignored", note))


def refused(reason: str, when: Callable[[Any], bool] = bool, parse: Parser = anything) -> Rule:
    return Rule(parse, lambda value: ("refused", reason) if when(value) else ("ignored", "it is off"))


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _switched_on(value: Any) -> bool:
    """Say whether `value` is True, or is a section with an "enabled" key that is switched on at any depth."""
    if not isinstance(value, Mapping):
        return value is True
    return any(
        item not in (False, "false", None) if key == "enabled" else isinstance(item, Mapping) and _switched_on(item)
        for key, item in value.items()
    )


def _present_and_not_off(value: Any) -> bool:
    return value is not False and not (isinstance(value, Mapping) and value.get("enabled") is False)


def _splits_layers(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return bool(value)
    return any(_splits_layers(item) for item in value.values() if isinstance(item, Mapping)) or any(
        value.get(key) not in (None, 0, 1, "0", "1") for key in ("autotp_size", "tp_size")
    )


def _judge_device(device: str) -> tuple[Verdict, str]:
    if device == "nvme":
        return "refused", "there is no offload to NVMe. Use 'cpu', or more ranks"
    return ("honoured", "") if device == "cpu" else ("ignored", "it is off")


def _judge_live(elements: int) -> tuple[Verdict, str]:
    return "hint", "memory_budget decides what stays gathered" if elements else "taken as memory_budget='min'"


def _judge_backend(name: str) -> tuple[Verdict, str]:
    return ("hint", "runs as 'aot_eager'") if name == "eager" else ("honoured", "")


def _judge_activations(value: Any) -> tuple[Verdict, str]:
    if not value:
        return "ignored", "it is off"
    return "ignored", NOT_RECOMPUTED


NOT_RECOMPUTED = 'it recomputes and offloads nothing here. For that, set "activations": "auto" in the zcompile section'
NOT_WRITTEN = "zcompile does not write this report"
_PLANNED = ignored("the planner decides this")
_SIZE = ignored("the planner sizes buckets", whole())
_INTERNAL = ignored("it tunes DeepSpeed's own implementation")
_REPORT = Rule(anything, lambda value: ("ignored", NOT_WRITTEN if _switched_on(value) else "it is off"))
_DEVICE = Rule(choice("none", "cpu", "nvme"), _judge_device)
_OFFLOAD = {
    "device": _DEVICE,
    "pin_memory": ignored("offloaded memory is always pinned"),
    **_each("nvme_path buffer_count buffer_size max_in_cpu pipeline_read pipeline_write fast_init", _INTERNAL),
    **_each("super_offload cpuadam_cores_perc", _INTERNAL),
    "ratio": Rule(number, lambda _: ("hint", "all of the state is offloaded")),
}

# These keys may also be spelt with the prefix "stage3_".
_STAGE_3 = {
    **_each("max_live_parameters max_reuse_distance", Rule(whole(), _judge_live)),
    **_each("prefetch_bucket_size param_persistence_threshold model_persistence_threshold", _SIZE),
    **_each("module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential", _PLANNED),
    **_each(
        "gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save",
        ignored("save_16bit_model always writes unsharded weights"),
    ),
}
SPELLINGS = {"bfloat16": "bf16", **{f"stage3_{name}": name for name in _STAGE_3}}

_ZERO = {
    "stage": Rule(whole(0, 3), lambda stage: ("honoured", "" if stage else "runs as stage 1, with the same result")),
    "offload_optimizer": _OFFLOAD,
    "offload_param": _OFFLOAD,
    **_each("cpu_offload cpu_offload_param cpu_offload_params", honoured(flag)),
    "leaf_module": _each("classes names name_suffixes", honoured(texts)),
    "leaf_module_names": honoured(texts),
    **_STAGE_3,
    **_each("reduce_bucket_size allgather_bucket_size sub_group_size", _SIZE),
    **_each("overlap_comm contiguous_gradients reduce_scatter allgather_partitions round_robin_gradients", _PLANNED),
    **_each(
        "use_multi_rank_bucket_allreduce compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights "
        "elastic_checkpoint cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1 parameter_alignment "
        "memory_efficient_linear pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings "
        "enable_sanity_checks save_muon_momentum_buffer_in_memory mics_hierarchical_params_gather",
        _INTERNAL,
    ),
    "zero_hpz_partition_size": honoured(whole()),
    "mics_shard_size": honoured(whole(-1)),
    **_each("zero_quantized_weights zero_quantized_gradients", honoured(flag)),
    "zero_quantized_nontrainable_weights": refused("weights are quantized only on their way", parse=flag),
    **_each(
        "zenflow reflow",
        refused("it changes how weights are updated, and zcompile has no such mode", _present_and_not_off),
    ),
}

_COMPILE = {
    **_each("deepcompile disable offload_opt_states offload_parameters", honoured(flag)),
    "offload_activation": Rule(flag, _judge_activations),
    "backend": Rule(choice("inductor", "aot_eager", "eager"), _judge_backend),
    "passes": Rule(
        texts,
        lambda names: (
            ("ignored", "the stage and sequence_parallel_size decide the passes")
            if set(names) <= {"z1", "z3", "autosp"}
            else (
                "refused",
                "only 'z1', 'z3' and 'autosp' have a counterpart; layers are not split automatically",
            )
        ),
    ),
    **_each(
        "autoep_non_moe free_activation free_activation_threshold offload_activation_pin_memory "
        "double_buffer symmetric_memory debug_log sync_before_reduce sync_after_reduce sync_before_allgather "
        "sync_after_allgather keep_int_input_tensors keep_all_input_tensors",
        _INTERNAL,
    ),
}

# These sections have no rules in `KEYS`. `Review` judges them with the code that builds or checks their contents.
BUILT = ("optimizer", "scheduler", "zcompile")
KEYS: dict[str, Any] = {
    **_each("train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps", honoured(whole(1))),
    "gradient_clipping": honoured(number),
    "steps_per_print": honoured(lambda value: 0 if str(value).lower().startswith("inf") else whole()(value)),
    "dataloader_drop_last": honoured(flag),
    "communication_data_type": honoured(dtype),
    "leaf_module_names": honoured(texts),
    "zero_optimization": _ZERO,
    "compile": _COMPILE,
    "fp16": {
        **_each("enabled auto_cast consecutive_hysteresis", honoured(flag)),
        **_each("loss_scale min_loss_scale", honoured(number)),
        **_each("loss_scale_window hysteresis", honoured(whole(1))),
        "initial_scale_power": honoured(whole(0, 120)),
        "fp16_master_weights_and_grads": ignored("it is off, or fp16 is", flag),
    },
    "bf16": {
        **_each("enabled check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states", honoured(flag)),
        "immediate_grad_update": _INTERNAL,
    },
    "torch_autocast": {
        "enabled": honoured(flag),
        "dtype": honoured(choice("bf16", "fp16", bfloat16="bf16", float16="fp16", half="fp16")),
        "lower_precision_safe_modules": Rule(texts, lambda _: ("hint", "all but fp32_modules travel in low precision")),
    },
    "data_types": {
        "keep_in_fp32_modules": honoured(patterns),
        "buffer_dtype": honoured(dtype),
        "grad_accum_dtype": Rule(dtype, lambda _: ("hint", "gradients add up in the master weights' dtype")),
        "param_dtype": Rule(dtype, lambda _: ("hint", "the bf16 and fp16 sections decide")),
    },
    "comms_logger": {
        **_each("enabled verbose prof_all", honoured(flag)),
        "prof_ops": honoured(texts),
        "debug": _INTERNAL,
    },
    "checkpoint": {
        "use_node_local_storage": honoured(flag),
        "load_universal": honoured(flag),
        **_each("tag_validation parallel_write writer checkpoint_serialization", _INTERNAL),
    },
    **_each("prescale_gradients gradient_predivide_factor", ignored("the mean is the same")),
    **_each(
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_allgather sparse_gradients "
        "graph_harvesting use_data_before_expert_parallelism aio hybrid_engine "
        "disable_python_gc timers log_level nebula datastates",
        _INTERNAL,
    ),
    "pipeline": ignored("it acts only through DeepSpeed's API of that name"),
    "activation_checkpointing": ignored("it only configures calls of deepspeed.checkpointing.checkpoint"),
    "wall_clock_breakdown": honoured(flag),
    **_each("memory_breakdown dump_state flops_profiler tensorboard wandb comet csv_monitor", _REPORT),
    "gradient_allreduce_op": refused("gradients are always averaged", lambda op: op != "mean", choice("mean", "sum")),
    "managed_gradient_accumulation": refused("use set_gradient_accumulation_boundary", lambda on: not on, flag),
    "sequence_parallel_size": honoured(whole()),
    "data_parallel_size": honoured(whole(1)),
    "seq_parallel_communication_data_type": honoured(dtype),
    "tensor_parallel": refused("layers are not split automatically", _splits_layers),
    "amp": refused("there is no Apex AMP. Use bf16 or fp16", _switched_on),
    **_each(
        "compression_training curriculum_learning data_efficiency progressive_layer_drop eigenvalue quantize_training "
        "autotuning elasticity",
        refused("it changes training, and zcompile has no such feature", _switched_on),
    ),
    "expert_parallel": refused('use "zcompile": {"experts": "exchange"} in its place', _switched_on),
    **_each(
        "sparse_attention weight_quantization",
        refused(
            "it changes the model, and zcompile has no such feature",
            lambda value: value and _present_and_not_off(value),
        ),
    ),
}
