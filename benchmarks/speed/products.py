"""`LowRank(1024)` in float32 beside the bare products that it needs, then on ten times the data.

The products are the change of basis and the normal matrix, at full precision.
"""

import jax
import jax.numpy as jnp
import numpy as np

import sfl_jax as sfl

from .common import field_error, header, in_turn, row, seconds, swings, verdict

WINDOWS, RANK, BLOCK = 10_000_000, 1024, 2**16


@jax.jit
def bare_products(features, transform, scales):
    def add(total, scale):  # The scale keeps the products inside the loop.
        design = jnp.matmul(features, scale * transform, precision="highest")
        return total + jnp.matmul(design.T, design, precision="highest"), None

    return jax.lax.scan(add, jnp.zeros_like(transform), scales)[0]


def solve(windows):
    return sfl.solve(windows, sfl.RBF(), sfl.Tikhonov(1e-4), solver=sfl.LowRank(RANK))


def run(shrink):
    size = WINDOWS // shrink
    windows = jax.device_put(sfl.make_windows(swings(size, np.float32)))
    blocks = -(-size // BLOCK)
    shapes = ((size // blocks, RANK), (RANK, RANK), (blocks,))
    operands = [jax.random.normal(jax.random.key(0), shape, np.float32) for shape in shapes]
    _, warm = in_turn([lambda: solve(windows), lambda: bare_products(*operands)])
    header("Windows", "Time, s", "Bare products", "Field error")
    row(size, *warm, field_error(solve(windows)))
    fields, data = [], swings(10 * size, np.float32)
    elapsed = seconds(lambda: fields.append(solve(sfl.make_windows(data))))
    row(10 * size, elapsed, "-", field_error(fields[0]))
    verdict(f"within 1.5 times the products ({warm[0] / warm[1]:.2f})", warm[0] <= 1.5 * warm[1])
