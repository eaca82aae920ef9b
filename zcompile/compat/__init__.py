"""Every use of a private torch API, and every difference between torch versions."""

from zcompile.compat.checks import require_toolchain as require_toolchain
from zcompile.compat.distributed import *  # noqa: F403
from zcompile.compat.dynamo import *  # noqa: F403
from zcompile.compat.eager import *  # noqa: F403
from zcompile.compat.lowering import *  # noqa: F403
