"""This package makes a shard act as the unsharded tensor would.

- A `ShardedTensor` has the true shape, dtype and strides, and no storage. It *covers* its shard, or is a lazy view.
- A *read* gathers, and gives a plain tensor. Any rank may read alone.
- A *write* changes the local shards, inside a write phase. All ranks write together.
- An *edit* is a write outside an optimizer's step.
- An *extension* is a kind of tensor that wraps a sharded one, such as DTensor.

`dispatch.py` says which operator is which.
"""

from zcompile import compat
from zcompile.tensor import dcp, dispatch, gradient, parameter, read
from zcompile.tensor.subclass import Behavior, ShardedTensor

compat.collective_hook.in_nested_lists.add(ShardedTensor)
compat.subclasses.add_higher_order_rule(ShardedTensor, dispatch.on_unsharded_operands)
ShardedTensor._behavior = Behavior(
    dispatch=dispatch.dispatch,
    read=read.read,
    get_grad=gradient.get_grad,
    set_grad=gradient.set_grad,
    set_data=parameter.set_data,
    take_gradients=gradient.take_gradients,
    copy_parameter=parameter.copy_parameter,
    write_items=dcp.write_items,
    chunk_list=dcp.chunk_list,
    chunk_at=dcp.chunk_at,
)
