"""Runs any optimizer on local shards. Its step is one write phase, in which pointwise results stay sharded."""
