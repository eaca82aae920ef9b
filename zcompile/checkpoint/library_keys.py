"""This module finds the keys under which transformers and PEFT save weights, which can differ from those in memory.

For example, Mixtral holds a layer's experts in one stacked tensor, but other programs expect a key for each expert. A
checkpoint records what its export needs in its facts. Each library is imported only if the model comes from it.
"""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.checkpoint import names
from zcompile.checkpoint.safetensors import Spec
from zcompile.encoded.tensor import Encoded
from zcompile.errors import CheckpointError
from zcompile.tensor import packed
from zcompile.tensor.deferred import Deferred, Deferring

Conversion = Callable[[dict[str, Tensor]], dict[str, Tensor]]
Read = Callable[[str], Tensor]


def has_adapters(model: nn.Module) -> bool:
    """Say whether `model` is a PeftModel, or a transformers model after `add_adapter`."""
    model = compat.dynamo.unwrap_compiled(model)
    return names.is_a(model, "PeftModel") or (
        names.is_a(model, "PreTrainedModel") and getattr(model, "_hf_peft_config_loaded", False)
    )


def is_exported_packed(model: nn.Module) -> bool:
    """Say whether an export holds quantized weights. Weights in fp8 or MXFP4 are exported decoded."""
    return any(packed.is_packed(param) and not isinstance(param, Encoded) for param in model.parameters())


def export_facts(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Return what an export needs besides the values. `docs/checkpoints.md` describes each of these facts."""
    model = compat.dynamo.unwrap_compiled(model)
    trainable = [key for key, value in state.items() if isinstance(value, Tensor) and value.requires_grad]
    facts: dict[str, Any] = {
        "trainable": trainable,
        "retied": [],
        "configs": {},
        "quantized": is_exported_packed(model),
    }
    if any(isinstance(param, Encoded) for param in model.parameters()):
        facts["encoded"] = True
    if names.is_a(model, "PreTrainedModel"):
        retied = getattr(model, "all_tied_weights_keys", None) or {}
        facts["retied"] = [key for key, source in retied.items() if key in state and state[key] is state.get(source)]
        facts["unsaved"] = sorted(getattr(model, "_keys_to_ignore_on_save", None) or ())
        facts["configs"] = _configs(model)
        if not (rules := _rules(model)) or getattr(model, "_weight_conversions", None):
            facts["conversions"] = [rule.source_patterns for rule in rules]
    if has_adapters(model):
        facts["adapters"] = _adapters(model, trainable)
    return facts


# transformers


def _configs(model: Any) -> dict[str, Any]:
    configs = {}
    for name in ("config", "generation_config"):
        if hasattr(config := getattr(model, name, None), "to_json_string"):
            configs[f"{name}.json"] = json.loads(config.to_json_string())  # type: ignore[union-attr]
    own = next((cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")), None)
    if own and "config.json" in configs:
        configs["config.json"]["architectures"] = [own.__name__]
    return configs


def _rules(model: Any) -> list[Any]:
    """Return the rules that turn stored keys into the model's keys.

    These are the rules that the model was loaded with, if it records any, and otherwise the rules of its class.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping

    used = getattr(model, "_weight_conversions", None)
    return get_model_conversion_mapping(model, add_legacy=False) if used is None else used


def conversion_of_model(model: nn.Module) -> Conversion | None:
    model = compat.dynamo.unwrap_compiled(model)
    if not names.is_a(model, "PreTrainedModel") or not _rules(model):
        return None
    from transformers.core_model_loading import revert_weight_conversion

    return functools.partial(revert_weight_conversion, model)


def conversion_of_checkpoint(facts: Mapping[str, Any], keys: Collection[str]) -> Conversion | None:
    """Return the key conversion for a checkpoint's model, or None if its keys need no conversion.

    The model is built on the meta device from the saved config. The rules of its class apply, unless `facts` lists
    rules.
    """
    config = facts["configs"].get("config.json")
    if config is None or facts.get("conversions") == [] or facts.get("adapters"):
        return None
    try:
        model = _without_values(config)
    except Exception as error:  # transformers may be missing, and it has no single error type for a bad config.
        raise CheckpointError(
            f"transformers decides the keys of this model's files, and cannot build it from its config: {error!r}"
        ) from error
    # transformers does not rename the keys of a model with custom code. In an older checkpoint, which has no "unsaved"
    # fact, the only sign of custom code is that some of the built model's keys are missing.
    if model is None or ("unsaved" not in facts and any(key not in keys for key, _ in model.named_parameters())):
        return None
    if facts.get("conversions"):
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(model)
        model._weight_conversions = [rule for rule in rules if rule.source_patterns in facts["conversions"]]
    return conversion_of_model(model)


def _without_values(config: Mapping[str, Any]) -> Any:
    """Build the model of `config` on the meta device, or return None if transformers does not have its class.

    Only transformers' own classes and eager attention are used, so a checkpoint cannot make this run other code.
    """
    import transformers

    kind: Any = getattr(transformers, (config.get("architectures") or [""])[0], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        return None
    parsed = kind.config_class.from_dict(copy.deepcopy(dict(config)))
    with torch.device("meta"):
        return kind._from_config(parsed, attn_implementation="eager")


def converted(
    specs: Mapping[str, Spec], read: Read, conversion: Conversion, wanted: set[str]
) -> tuple[dict[str, Spec], Read]:
    """Return the specs of the tensors that `conversion` makes from the `wanted` keys, and a function that reads them.

    Each tensor is computed only when it is read.
    """
    mode = Deferring()

    def on_host(key: str) -> Tensor:
        return read(key).to_dense().to("cpu", specs[key][0])

    sources = {key: mode.source(key, *spec, functools.partial(on_host, key)) for key, spec in specs.items()}
    results = conversion(dict(sources))
    results = {
        key: value for key, value in results.items() if not isinstance(value, Deferred) or value.origins & wanted
    }
    return {key: (value.dtype, value.shape) for key, value in results.items()}, lambda key: mode.value(results[key])


# PEFT


def _adapters(model: Any, trainable: list[str]) -> dict[str, Any] | None:
    """Return each adapter's config, and the model's key for each key in the adapter's file.

    The result is None if such files would lack a trained weight, or would hold values that PEFT has to compute.
    """
    from peft import get_peft_model_state_dict

    state = names.model_state(model)
    ties = names.ties(state)
    key_of = {id(value): key for key, value in state.items() if key not in ties}
    is_wrapped = names.is_a(model, "PeftModel")
    prefix = "" if is_wrapped else "base_model.model."
    saved = list(model.peft_config) if is_wrapped else model.active_adapters()
    adapters = {}
    for name, config in ((name, model.peft_config[name]) for name in saved):
        if config.is_prompt_learning:
            return None
        own = get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=_has_embeddings(model, config))
        if any(id(value) not in key_of for value in own.values()):
            return None
        settings = config.to_dict() | {"inference_mode": True}
        if is_wrapped and config.task_type is None:
            base = type(model.get_base_model())
            settings["auto_mapping"] = {"base_model_class": base.__name__, "parent_library": base.__module__}
        # transformers saves its one active adapter in the folder itself, as PEFT does the default one.
        adapters[name if is_wrapped or len(saved) > 1 else "default"] = {
            "keys": {prefix + key: key_of[id(value)] for key, value in own.items()},
            "config": json.loads(json.dumps(settings, default=sorted)),
        }
    covered = {key for adapter in adapters.values() for key in adapter["keys"].values()}
    return adapters if covered.issuperset(ties.get(key, key) for key in trainable) else None


def _has_embeddings(model: Any, adapter_config: Any) -> bool:
    """Say whether an adapter's file includes the embeddings. PEFT includes them if they are adapted or resized.

    PEFT asks the Hub whether they were resized. A save must not use the network, so this reads only local files.
    """
    if not hasattr(model, "get_input_embeddings") or not hasattr(getattr(model, "config", None), "from_pretrained"):
        return False
    adapted = (name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "lora_A"))
    if not {"embed_tokens", "lm_head"}.isdisjoint(adapted):
        return True
    from transformers.utils import cached_file

    base = adapter_config.base_model_name_or_path
    try:
        stored = base and cached_file(base, "config.json", local_files_only=True)
    except OSError:  # If the base model cannot be found, PEFT also assumes that nothing was resized.
        return False
    size = getattr(model.config, "vocab_size", None)
    return bool(stored and size and size != type(model.config).from_json_file(stored).vocab_size)
