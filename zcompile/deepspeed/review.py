"""This module gives each key of a DeepSpeed config a verdict. `keys.py` defines the verdicts and the rules."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from zcompile.deepspeed import optimizers, schedules
from zcompile.deepspeed.keys import BUILT, KEYS, SPELLINGS, Rule, Verdict
from zcompile.deepspeed.reading import AUTO, argument
from zcompile.errors import ConfigError, nearest
from zcompile.options import checked

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
UNKNOWN = "DeepSpeed does not read it either"
_COMMENTS = ("_", "//", "#", "$")
_MOST_GROUPS = 256
# An unknown top-level key that is at least this similar to a known key is refused as a misspelling. A less similar key
# is ignored, since it may be a note or belong to another program.
_MISSPELT = 0.8


class Finding(NamedTuple):
    key: str
    value: Any
    verdict: Verdict
    note: str = ""

    def __str__(self) -> str:
        shown = json.dumps(self.value, default=repr, skipkeys=True)
        line = f"{self.key} = {shown[:57] + '...' if len(shown) > 60 else shown}{': ' * bool(self.note)}{self.note}"
        return printable(line)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:500])


class Review:
    """A `Review` checks every key of a DeepSpeed config.

    `findings` lists the verdicts. `values` holds each usable value under its dotted key, such as "fp16.enabled".

    A null counts as a missing key, except that it turns off a setting that is on by default.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.findings: list[Finding] = []
        self.values: dict[str, Any] = {}
        self._off_if_null: dict[str, Any] = {"gradient_clipping": 0, "managed_gradient_accumulation": False}
        self._walk(config, KEYS, "")
        self._built("optimizer", config.get("optimizer"), optimizers.find, _try_optimizer)
        self._built("scheduler", config.get("scheduler"), schedules.find, _try_scheduler)
        for name, value in self._section("zcompile", config.get("zcompile")).items():
            self._option(name, value)
        self._combinations()

    @property
    def refusals(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == "refused"]

    def require_runnable(self) -> None:
        if self.refusals:
            raise ConfigError("\n  ".join(["The config cannot run.", *map(str, self.refusals)]))

    def under(self, prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}

    def _note(self, key: str, value: Any, verdict: Verdict, note: str = "") -> None:
        self.findings.append(Finding(key, value, verdict, note))

    def _section(self, key: str, value: Any) -> Mapping[str, Any]:
        if value is not None and not isinstance(value, Mapping):
            self._note(key, value, "refused", "it must be an object, in braces")
        return {str(name): item for name, item in value.items()} if isinstance(value, Mapping) else {}

    def _walk(self, section: Mapping[str, Any], rules: Mapping[str, Any], prefix: str, stored: str = "") -> None:
        for spelt, value in section.items():
            name = SPELLINGS.get(spelt, str(spelt))
            key = f"{prefix}{spelt}"
            rule = rules.get(name)
            if name in BUILT and not prefix:
                continue
            if rule is None:
                self._unknown(key, str(spelt), value, [*rules, *(k for k, v in SPELLINGS.items() if v in rules)])
            elif name != spelt and section.get(name, value) != value:
                self._note(key, value, "refused", f"{prefix}{name} is the same key, with another value")
            elif value is None and key not in self._off_if_null:
                self._note(key, value, "ignored", "it is not set")
            elif key == "zero_optimization" and isinstance(value, bool):  # This is the oldest way to write a stage.
                self._judge(key, f"{key}.stage", int(value), rule["stage"])
            elif isinstance(rule, Rule):
                self._judge(key, f"{stored}{name}", self._off_if_null[key] if value is None else value, rule)
            else:
                self._walk(self._section(key, value), rule, f"{key}.", f"{stored}{name}.")

    def _unknown(self, key: str, name: str, value: Any, known: list[str]) -> None:
        if name.startswith(_COMMENTS) or name.lower() in ("comment", "comments"):
            self._note(key, value, "ignored", "it is a comment")
        elif name == "max_grad_norm":
            self._note(key, value, "refused", "the key for that is gradient_clipping, at the top level")
        elif key != name:
            self._note(key, value, "refused", f"there is no such key{nearest(name, known)}")
        elif suggestion := nearest(name, [*known, *BUILT], _MISSPELT):
            self._note(key, value, "refused", f"there is no such key{suggestion}")
        else:
            homes = [
                home for home, rules in KEYS.items() if isinstance(rules, dict) and SPELLINGS.get(name, name) in rules
            ]
            self._note(key, value, "ignored", UNKNOWN + (f". Did you mean '{homes[0]}.{name}'?" if homes else ""))

    def _judge(self, key: str, stored: str, value: Any, rule: Rule) -> None:
        if isinstance(value, str) and value.strip().lower() == AUTO:
            self.values[stored] = AUTO
            return self._note(key, value, "later", "to be supplied, or worked out")
        try:
            self.values[stored] = rule.parse(value)
        except ValueError as error:
            return self._note(key, value, "refused", f"it must be {error}")
        self._note(key, value, *rule.judge(self.values[stored]))

    def _built(self, key: str, given: Any, find: Callable[[str], Any], trial: Callable[..., Any]) -> None:
        """Judge the section of an optimizer or a scheduler, by building it once as a trial."""
        section = self._section(key, given)
        refusals = len(self.refusals)
        for name in sorted(section.keys() - {"type", "params", "legacy_fusion"}):
            if isinstance(section[name], str) and not nearest(name, ["type"]):
                self._note(f"{key}.{name}", section[name], "ignored", UNKNOWN)
            else:
                self._unknown(f"{key}.{name}", name, section[name], ["type", "params"])
        if not section:
            return
        kind = section.get("type")
        try:
            signature = list(inspect.signature(find(str(kind).strip())).parameters.values())[1:]
        except ConfigError as error:
            return self._note(f"{key}.type", kind, "refused", str(error))
        self.values[f"{key}.type"] = str(kind).strip()
        self._note(f"{key}.type", kind, "honoured")
        params = self._section(f"{key}.params", section.get("params"))
        known = [item.name for item in signature]
        self._off_if_null |= {f"{key}.params.{item.name}": False for item in signature if item.default is True}
        rules = dict.fromkeys(known, Rule(argument, lambda _: ("honoured", "")))
        self._walk(params, rules, f"{key}.params.", f"{key}.params.")
        values = self.under(f"{key}.params.")
        for item in signature:
            if item.default is item.empty and params.get(item.name) is None:
                self._note(f"{key}.params.{item.name}", None, "refused", f"{kind} needs it")
        if len(self.refusals) > refusals:
            return
        required = {item.name for item in signature if item.default is item.empty}
        values = {
            name: 1 if value == AUTO else value for name, value in values.items() if value != AUTO or name in required
        }
        try:
            trial(self.values[f"{key}.type"], values)
        except ConfigError as error:
            self._note(f"{key}.params", dict(params), "refused", str(error))

    def _option(self, name: str, value: Any) -> None:
        if name.startswith(_COMMENTS):
            return self._note(f"zcompile.{name}", value, "ignored", "it is a comment")
        try:
            parsed = argument(value)
            parsed = int(parsed) if isinstance(parsed, float) and parsed.is_integer() else parsed
            self.values[f"zcompile.{name}"] = checked({name: parsed})[name]
        except (ValueError, TypeError) as error:
            return self._note(f"zcompile.{name}", value, "refused", str(error))
        self._note(f"zcompile.{name}", value, "honoured")

    def _combinations(self) -> None:
        get = self.values.get
        refused = {finding.key for finding in self.refusals}
        total, micro, steps = map(get, BATCH_KEYS)
        if total is None and micro is None and not refused.intersection(BATCH_KEYS):
            self._note(BATCH_KEYS[1], None, "refused", f"it is needed, or else {BATCH_KEYS[0]}")
        share = (micro if isinstance(micro, int) else 1) * (steps if isinstance(steps, int) else 1)
        if isinstance(total, int) and total % share:
            self._note(BATCH_KEYS[0], total, "refused", f"it is no multiple of {share}, each rank's samples in a step")
        if get("fp16.enabled") is True and get("bf16.enabled") is True:
            self._note("fp16.enabled", True, "refused", "bf16 is enabled too")
        if get("fp16.enabled") and get("fp16.fp16_master_weights_and_grads") is True:
            self._note("fp16.fp16_master_weights_and_grads", True, "refused", "master weights are float32 under fp16")
        master, state = (get(f"bf16.bf16_{name}") is True for name in ("master_weights_and_grads", "optimizer_states"))
        if master != state and get("bf16.enabled"):
            reason = "it must equal bf16_master_weights_and_grads: optimizer state has the master weights' dtype"
            self._note("bf16.bf16_optimizer_states", state, "refused", reason)


def _try_optimizer(name: str, arguments: dict[str, Any]) -> None:
    optimizers.build(name, arguments, [torch.zeros(2, 2, device="cpu")])


def _try_scheduler(name: str, arguments: dict[str, Any]) -> None:
    count = max(
        [1, *(len(value) for key, value in arguments.items() if isinstance(value, list) and key != "milestones")]
    )
    optimizer = torch.optim.Adam([{"params": [torch.zeros(1, device="cpu")]} for _ in range(min(count, _MOST_GROUPS))])
    scheduler = schedules.build(name, arguments, optimizer)
    optimizer.step()
    try:
        scheduler.step()
    except Exception as error:
        raise ConfigError(f"{name} cannot take a step with scheduler.params: {error}") from error
