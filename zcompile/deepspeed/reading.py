"""This module reads a config, and the values in it."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from zcompile import files
from zcompile.errors import ConfigError

AUTO = "auto"
_MAX_HJSON_LINE = 4096
Parser = Callable[[Any], Any]


def read_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(source, str | os.PathLike | Mapping):
        raise ConfigError(f"config must be a JSON file's path or a dict, not {type(source).__name__}.")
    name = "The config" if isinstance(source, Mapping) else os.fspath(source)
    try:
        config = source if isinstance(source, Mapping) else _load(name)
        files.require_shallow(config, name)
    except files.Unreadable as error:
        raise ConfigError(str(error)) from error
    if not isinstance(config, Mapping):
        raise ConfigError(f"{name} must hold a JSON object, in braces.")
    return config


def _load(name: str) -> Any:
    """Parse a config file as Hjson, as DeepSpeed does.

    Hjson is JSON that allows comments, trailing commas and bare words.
    """
    import hjson

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ConfigError(f"{name} has the duplicate key {key!r}. Keep one of its values.")
        return dict(pairs)

    try:
        lines = files.read_lines(name)
    except OSError as error:
        raise ConfigError(f"Cannot read {name[:200]}: {error.strerror}.") from error
    text = "\n".join(lines)
    try:
        if max(map(len, lines)) > _MAX_HJSON_LINE:
            _require_plain_json(name, text)
        return hjson.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise files.too_deep(name) from None
    except ConfigError:
        raise
    # hjson raises IndexError for a truncated file, and OverflowError for 1e999.
    except (ValueError, IndexError, OverflowError) as error:
        raise ConfigError(f"{name} is not valid JSON or Hjson: {error}.") from error


def _require_plain_json(name: str, text: str) -> None:
    """Raise unless `text` is plain JSON. Hjson's parser takes time that is quadratic in the length of a line."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{name} is not valid JSON, as a file with a line of over {_MAX_HJSON_LINE:,} characters must be: {error}."
        ) from error


# Each parser returns the value as Python uses it, or raises ValueError with what was expected.


def anything(value: Any) -> Any:
    return value


def flag(value: Any) -> bool:
    value = {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value
    if not isinstance(value, int | float) or value not in (0, 1):
        raise ValueError("true or false")
    return bool(value)


def number(value: Any) -> float:
    try:
        parsed = math.nan if isinstance(value, bool) else float(value)
    except (ValueError, TypeError, OverflowError):
        parsed = math.nan
    if not 0 <= parsed < math.inf:
        raise ValueError("a number, 0 or more")
    return parsed


def whole(least: int = 0, most: float = math.inf) -> Parser:
    def parse(value: Any) -> int:
        try:
            parsed = -1.0 if value in (-1, "-1") else number(value)
        except ValueError:
            parsed = math.nan
        if not (parsed.is_integer() and least <= parsed <= most):
            raise ValueError(f"a whole number from {least}" + (f" to {most}" if most < math.inf else " up"))
        return int(parsed)

    return parse


def choice(*names: str, **aliases: str) -> Parser:
    def parse(value: Any) -> str:
        name = str(value).strip().lower().removeprefix("torch.")
        if name not in (*names, *aliases):
            raise ValueError(" or ".join(map(repr, names)))
        return aliases.get(name, name)

    return parse


def texts(value: Any) -> list[str]:
    listed = [value] if isinstance(value, str | type) else value
    if not isinstance(listed, list | tuple) or not all(isinstance(item, str | type) for item in listed):
        raise ValueError("a list of names")
    return [item if isinstance(item, str) else item.__name__ for item in listed]


def as_pattern(text: str) -> re.Pattern[str]:
    return re.compile(text.replace("*", ".*"))


def patterns(value: Any) -> list[str]:
    try:
        return [text for text in texts(value) if as_pattern(text)]
    except re.error as error:
        raise ValueError(f"a list of patterns ({error})") from error


def argument(value: Any) -> Any:
    """Convert an argument of an optimizer or a scheduler. Text that spells a number or a boolean is parsed."""
    if isinstance(value, list | tuple):
        return [argument(item) for item in value]
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            return {"true": True, "false": False}.get(value.strip().lower(), value)
    if isinstance(value, int | float) and not abs(value) < 1e300:
        raise ValueError("a finite number")
    return value


dtype = choice(
    "bf16", "fp16", "fp32", bfloat16="bf16", bfp16="bf16", float16="fp16", half="fp16", float32="fp32", float="fp32"
)
