"""The errors that zcompile raises at run time."""


class ShardingError(RuntimeError):
    """Something was asked that a sharded model cannot do."""


class RankMismatchError(ShardingError):
    """Ranks reached different operations, where all must do the same one. Nothing was changed."""


class PeerError(ShardingError):
    """Another rank raised, died or stopped answering. The job cannot go on."""
