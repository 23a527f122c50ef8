"""The port-Hamiltonian kernel, with R learned, against the same kernels without structure."""

import numpy as np

import sfl_jax as sfl
from sfl_jax._kernels.hamiltonian import energy_prior

from .draws import training_and_fresh


class Shared(sfl.AbstractKernel):
    """One kernel for all outputs, where `fit` would give each its own length scales."""

    kernel: sfl.AbstractKernel

    def gram(self, a, b):
        return self.kernel.gram(a, b)

    def scaled_to(self, scales):
        return Shared(self.kernel.scaled_to(scales.with_amplitude(np.mean(scales.amplitude))))


DAMPING = {"mass_spring": 0.1, "pendulum": 0.15, "duffing": 0.2}
J = [[0.0, 1.0], [-1.0, 0.0]]
COLUMNS = ("Kernel", *DAMPING)


def kernels():
    return {
        "RBF, shared": Shared(sfl.RBF()),
        "RBF, per output": sfl.RBF(),
        "sum, per output": energy_prior(2),
        "port-Hamiltonian RBF": sfl.PortHamiltonian(J, kernel=sfl.RBF()),
        "port-Hamiltonian sum": sfl.PortHamiltonian(J),
    }


def measure(kernel, name, seed, samples):
    """The field error and, if the kernel learns it, the relative error of the damping."""
    system = sfl.reference.SYSTEMS[name]
    data, fresh = training_and_fresh(name, system, seed, runs=3, samples=samples, noise=0.03)
    model = sfl.fit(data, kernel=kernel)
    damping = model.kernel.R[1, 1] if isinstance(kernel, sfl.PortHamiltonian) else np.nan
    return sfl.reference.field_error(model, system, fresh), abs(damping / DAMPING[name] - 1)


def rows(seeds, samples=64):
    for label, kernel in kernels().items():
        results = np.array(
            [[measure(kernel, name, seed, samples) for seed in seeds] for name in DAMPING]
        )
        errors = np.exp(np.log(results[..., 0]).mean(axis=1))
        yield label, *(f"{error:.4f}" for error in errors)
        if isinstance(kernel, sfl.PortHamiltonian):
            yield "its worst damping error", *(f"{x:.1%}" for x in results[..., 1].max(axis=1))


def scarce_rows(seeds):
    return rows(seeds, samples=16)
