"""This module reads a hostfile, and DeepSpeed's files of environment variables."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from zcompile import files
from zcompile.errors import ConfigError

_NAME = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)\s*=")
_QUOTED = re.compile(r"""(["'])(.*?)\1(?:\s+#.*)?""")
_COMMENT = re.compile(r"\s#")


def read_hostfile(path: Path) -> dict[str, int]:
    """Return each host with its number of slots, in the file's order."""
    hosts: dict[str, int] = {}
    for where, line in _lines(path):
        if not (found := re.fullmatch(r"(\w[\w.:@%-]*)\s+slots=([0-9]{1,4})([\s#].*)?", line)):
            raise ConfigError(f"{where} is not of the form 'HOST slots=N': {line[:80]!r}")
        if found[1] in hosts:
            raise ConfigError(f"{where} lists {found[1]} a second time.")
        hosts[found[1]] = int(found[2])
    if not hosts:
        raise ConfigError(f"{path} lists no host.")
    return hosts


def read_variables() -> dict[str, str]:
    """Read the environment variables in `.deepspeed_env`, or in the file that DS_ENV_FILE names.

    Look in the home folder and then in the current folder, whose values take precedence.
    """
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    variables = {}
    paths = [path for folder in (Path.home(), Path()) if (path := folder / name).exists()]
    if "DS_ENV_FILE" in os.environ and not paths:
        raise ConfigError(f"DS_ENV_FILE names {name}, which is in neither the home folder nor this one.")
    for where, line in (found for path in paths for found in _lines(path)):
        if not (found := _NAME.match(line)):
            # The message does not show the line, since it may hold a secret.
            raise ConfigError(f"{where} is not of the form 'NAME=VALUE'.")
        variables[found[1]] = _value(line[found.end() :])
    return variables


def _value(text: str) -> str:
    """Parse a variable's value.

    As in a shell, a comment starts at a # that follows a space and is outside the quotes.
    """
    if quoted := _QUOTED.fullmatch(text.strip()):
        return quoted[2]
    return _COMMENT.split(text, maxsplit=1)[0].strip()


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    try:
        lines = files.read_lines(path)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except files.Unreadable as error:
        raise ConfigError(str(error)) from error
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            yield f"Line {number} of {path}", line
