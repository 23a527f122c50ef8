"""Train an encoder and a filter's lambda together, through `solve`, in float32.

Six sensors mix the two states of a pendulum with two channels of pure noise. The encoder must
find coordinates that obey a differential equation. Its loss is the residual, on held-out runs,
of the field solved on the other runs.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sfl_jax as sfl


class Model(eqx.Module):
    encoder: eqx.nn.Linear
    filter: sfl.Tikhonov

    def encode(self, readings):
        latent = jax.vmap(jax.vmap(self.encoder))(readings)
        # Decorrelated and of unit size, or a constant would be the best encoding.
        first, second = jnp.moveaxis(latent - latent.mean(axis=(0, 1)), -1, 0)
        first /= first.std()
        second -= first * jnp.mean(first * second)
        return jnp.stack([first, second / second.std()], axis=-1)


def held_out_loss(model, ts, readings):
    latent = model.encode(readings)
    training = sfl.make_windows(sfl.Trajectories(ts[::2], latent[::2]))
    held_out = sfl.make_windows(sfl.Trajectories(ts[1::2], latent[1::2]))
    field = sfl.solve(training, sfl.RBF(2.0), model.filter)
    return jnp.log(jnp.mean(sfl.residual(held_out, field) ** 2, axis=0)).mean()


def train(steps=300):
    """Returns the model, its losses, and the share of the true states that it explains."""
    rng = np.random.default_rng(0)
    clean = sfl.reference.pendulum.sample(jax.random.key(0), runs=6, samples=40, noise=0.005)
    ts, states = clean.ts.astype(np.float32), np.asarray(clean.xs, np.float32)
    sources = np.concatenate([states, 0.3 * rng.standard_normal(states.shape)], axis=-1)
    mixing = np.linalg.qr(rng.standard_normal((6, 4)))[0]
    readings = (sources @ mixing.T).astype(np.float32)

    encoder = eqx.nn.Linear(6, 2, use_bias=False, dtype=jnp.float32, key=jax.random.key(1))
    model = Model(encoder, sfl.Tikhonov(np.float32(0.1)))
    parameters, structure = eqx.partition(model, sfl.trainable(model))
    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, steps))

    @jax.jit
    def step(parameters, state, ts, readings):
        loss, gradient = jax.value_and_grad(
            lambda p: held_out_loss(eqx.combine(p, structure), ts, readings)
        )(parameters)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(parameters, updates), state, loss

    state, losses = optimiser.init(parameters), []
    for _ in range(steps):
        parameters, state, loss = step(parameters, state, ts, readings)
        losses.append(loss)

    model = eqx.combine(parameters, structure)
    latent = np.asarray(model.encode(readings)).reshape(-1, 2)
    centred = (states - states.mean(axis=(0, 1))).reshape(-1, 2)
    unexplained = np.linalg.lstsq(latent, centred)[1].sum() / np.sum(centred**2)
    return model, np.exp(np.array(losses)), 1 - unexplained


if __name__ == "__main__":
    model, losses, explained = train()
    print(f"Mean squared residual: {losses[0]:.3g} at first, {losses[-1]:.3g} at last.")
    print(f"lambda: 0.1 at first, {model.filter.lam:.2g} at last.")
    print(f"The encoding explains {explained:.2%} of the true states' variance.")
