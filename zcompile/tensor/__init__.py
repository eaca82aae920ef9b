"""This package makes a sharded tensor behave as the unsharded tensor would.

- A `ShardedTensor` has the true shape, dtype and strides, and no storage. It *covers* its shard if it stands for the
  entire unsharded tensor, with the same shape, strides and dtype. Otherwise it is a *lazy view*, which gathers nothing
  until it is read.
- A *read* gathers, and returns a plain tensor. Any rank may read alone.
- A *write* changes the local shards, inside a write phase. All ranks write together.
- An *edit* is a write outside an optimizer's step.
- An *extension* is a kind of tensor that wraps a sharded tensor, such as DTensor.
- Under `param_dtype`, the model computes with a *narrowed* stand-in for each parameter. The real parameter is the
  stand-in's *master*.

`dispatch.py` decides whether an operator is a view, a read or a write.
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
