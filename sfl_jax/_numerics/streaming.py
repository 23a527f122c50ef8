"""Sums and maps over independent pieces of work: on one device, on a mesh, or from the host."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from .compiling import compiled
from .device import device_bytes, platform
from .trees import is_traced

# `work(shared, piece)` gives a tree to add up over the pieces, and a tree to stack.
Work = Callable[[Any, Any], tuple[Any, Any]]

# Of the device's memory, for the pieces in progress. Their gradients take a few times as much.
_DEVICE_SHARE = 1 / 16
_MOST_AT_ONCE = 64
# Pieces sent from the host to each device at a time.
_PIECES_PER_TRANSFER = 8


class HostStack(NamedTuple):
    """Pieces that stay on the host. `take(indices)` stacks some of them as NumPy arrays."""

    length: int
    take: Callable[[np.ndarray], Any]


def pieces_at_once(piece_bytes: int) -> int:
    """An accelerator is kept busy by many pieces at once, and a CPU's cache holds only one."""
    if platform() == "cpu":
        return 1
    return min(max(int(_DEVICE_SHARE * device_bytes()) // piece_bytes, 1), _MOST_AT_ONCE)


def length(pieces: Any) -> int:
    return pieces.length if isinstance(pieces, HostStack) else len(jax.tree.leaves(pieces)[0])


def first(pieces: Any) -> Any:
    stack = pieces.take(np.zeros(1, int)) if isinstance(pieces, HostStack) else pieces
    return jax.tree.map(lambda leaf: leaf[0], stack)


def zipped(pieces: Any, stack: Any) -> Any:
    """Each piece paired with its entry of `stack`."""
    if not isinstance(pieces, HostStack):
        return pieces, stack
    return HostStack(
        pieces.length,
        lambda indices: (pieces.take(indices), jax.tree.map(lambda x: x[indices], stack)),
    )


def fold(work: Work, shared: Any, pieces: Any, at_once: int = 1) -> tuple[Any, Any]:
    """The sum of each piece's first result, and the stack of their second.

    The devices of the current mesh share the pieces. Derivatives compute each piece again, so
    they store nothing but its inputs.
    """
    if not isinstance(pieces, HostStack):
        return _on_devices(work, shared, pieces, np.ones(length(pieces), bool), at_once)
    arrays, rest = eqx.partition(shared, eqx.is_inexact_array)

    @jax.custom_vjp
    def streamed(arrays: Any) -> tuple[Any, Any]:
        return _from_host(work, eqx.combine(arrays, rest), pieces, at_once)

    def backward(arrays: Any, cotangents: Any) -> tuple[Any]:
        return _from_host(_Pullback(work), (arrays, rest, cotangents[0]), pieces, at_once)[:1]

    streamed.defvjp(lambda arrays: (streamed(arrays), arrays), backward)
    return streamed(arrays) if is_traced(arrays) else _from_host(work, shared, pieces, at_once)


class _Pullback(NamedTuple):
    """The work of finding the gradient of a piece's share of the sum."""

    work: Work

    def __call__(self, shared: Any, piece: Any) -> tuple[Any, None]:
        arrays, rest, cotangent = shared
        pull = jax.vjp(lambda arrays: self.work(eqx.combine(arrays, rest), piece)[0], arrays)[1]
        return pull(cotangent)[0], None


def _from_host(work: Work, shared: Any, pieces: HostStack, at_once: int) -> tuple[Any, Any]:
    total, stacks = None, []
    for batch, counted in _batches(pieces, at_once):
        # Waiting here, and no earlier, lets the host prepare a batch while the last one runs.
        total = jax.block_until_ready(total)
        stacks[-1:] = jax.device_get(stacks[-1:])
        part, stack = _on_batch(work, shared, batch, counted, at_once)
        total = part if total is None else jax.tree.map(jnp.add, total, part)
        stacks.append(stack)
    return total, jax.tree.map(lambda *parts: np.concatenate(parts)[: pieces.length], *stacks)


def _batches(pieces: HostStack, at_once: int) -> Iterator[tuple[Any, np.ndarray]]:
    """All of one shape, whatever the length, with a mask of the pieces that are not repeats."""
    mesh = jax.sharding.get_mesh()
    size = max(mesh.size, 1) * max(at_once, _PIECES_PER_TRANSFER)
    for start in range(0, pieces.length, size):
        wanted = start + np.arange(size)
        batch = pieces.take(np.minimum(wanted, pieces.length - 1))
        if not mesh.empty:
            place = functools.partial(_placed, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
            batch = jax.tree.map(place, batch)
        yield batch, wanted < pieces.length


def _placed(sharding: NamedSharding, array: np.ndarray) -> jax.Array:
    """Each process moves only the parts that its own devices hold."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _on_devices(work: Work, shared: Any, pieces: Any, counted: Any, at_once: int) -> Any:
    count, mesh = length(pieces), _mesh_of(pieces)
    devices = max(mesh.size, 1) if count > 1 else 1
    # Equal groups, so that little of the last is padding.
    groups = -(-count // (devices * at_once))
    at_once = -(-count // (devices * groups))
    if extra := groups * devices * at_once - count:
        pieces = jax.tree.map(lambda x: jnp.concatenate([x, x[:1].repeat(extra, 0)]), pieces)
        counted = jnp.pad(counted, (0, extra))
    arrays, rest = eqx.partition(shared, eqx.is_array)

    def on_one(arrays: Any, pieces: Any, counted: Any) -> tuple[Any, Any]:
        return _scan(functools.partial(work, eqx.combine(arrays, rest)), pieces, counted, at_once)

    if devices == 1:
        total, stack = on_one(arrays, pieces, counted)
    else:
        total, stack = _on_mesh(on_one, mesh, arrays, pieces, counted)
    return total, jax.tree.map(lambda x: x[:count], stack)


_on_batch = compiled(_on_devices)


def _mesh_of(pieces: Any) -> Any:
    """The mesh that the caller set, or else the one that holds the data."""
    held = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(pieces))
    ambient = jax.sharding.get_abstract_mesh()
    mesh = next((mesh for mesh in (ambient, *held) if not mesh.empty), ambient)
    # Inside a `shard_map`, the devices are already at work on different things.
    return jax.sharding.AbstractMesh((), ()) if AxisType.Manual in mesh.axis_types else mesh


def _on_mesh(on_one: Callable[..., Any], mesh: Any, arrays: Any, *stacks: Any) -> Any:
    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
    explicit = [
        n
        for n, kind in zip(mesh.axis_names, mesh.axis_types, strict=True)
        if kind == AxisType.Explicit
    ]
    if explicit:
        stacks = jax.sharding.reshard(stacks, NamedSharding(mesh, PartitionSpec(tuple(explicit))))

    def on_each(*arguments: Any) -> tuple[Any, Any]:
        total, stack = on_one(*arguments)
        gather = functools.partial(lax.all_gather, axis_name=mesh.axis_names, tiled=True)
        return lax.psum(total, mesh.axis_names), jax.tree.map(gather, stack)

    return jax.shard_map(
        on_each, mesh=mesh, in_specs=(whole, split, split), out_specs=whole, check_vma=False
    )(arrays, *stacks)


def _scan(work: Callable[[Any], Any], pieces: Any, counted: Any, at_once: int) -> tuple[Any, Any]:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def on_group(group: Any, counted: Any) -> tuple[Any, Any]:
        if at_once == 1:
            part, stack = work(first(group))
            return part, jax.tree.map(lambda x: x[None], stack)
        parts, stack = jax.vmap(work)(group)
        return jax.tree.map(lambda x: jnp.sum(x.T, axis=-1, where=counted).T, parts), stack

    groups = jax.tree.map(
        lambda x: x.reshape(len(x) // at_once, at_once, *x.shape[1:]), (pieces, counted)
    )
    shapes = jax.eval_shape(on_group, *first(groups))
    nothing = functools.partial(jax.tree.map, lambda x: jnp.zeros(x.shape, x.dtype))

    def advance(total: Any, group: Any) -> tuple[Any, Any]:
        if isinstance(counted, np.ndarray):
            part, stack = on_group(*group)
        else:
            part, stack = lax.cond(group[1].any(), on_group, lambda *_: nothing(shapes), *group)
        return jax.tree.map(jnp.add, total, part), stack

    total, stack = lax.scan(advance, nothing(shapes[0]), groups)
    return total, jax.tree.map(lambda x: x.reshape(len(counted), *x.shape[2:]), stack)
