"""Exported source is run, and compared with the model that it came from."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from jax import lax

import sfl_jax as sfl
from sfl_jax._models.export import numpy_source
from sfl_jax._numerics.trees import replace
from sfl_jax._symbolic import ODE, Equations, evaluate, parse_system
from sfl_jax._symbolic.expression import ONE
from tests.edges.samples import FOLDER, POINTS, users_parts
from tests.physics.common import FLIP, J, R, pendulum_windows

NOISE, FEW = sfl.Noise(0.01), sfl.LowRank(12)
KERNELS = {
    "sum of products": lambda: sfl.Matern(2.0) * sfl.Periodic(coords=[0]) + sfl.Polynomial(2),
    "curl free": lambda: sfl.CurlFree(sfl.Matern(2.0)),
    "divergence free": lambda: sfl.DivergenceFree(),
    "port": lambda: sfl.PortHamiltonian(J, R),
    "equivariant": lambda: sfl.Equivariant(FLIP, sfl.RBF(2.0), inputs=[1, -1]),
    "projected": lambda: sfl.Projected(sfl.ControlAffine(sfl.RBF()), [[1.0], [-2.0]]),
}


def executed(source):
    assert [line for line in source.splitlines() if line.startswith(("import", "from"))] == [
        "import numpy as np"
    ]
    exec(source, scope := {})
    return scope


def check(model, points=POINTS, tolerance=1e-7):
    rates = executed(model.equations().python())["rates"]
    u = np.array([0.4]) if model.input_names else None
    expected = np.asarray(model(points, u))
    found = [rates(0.0, x, u) for x in points]
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def saved(name):
    return sfl.load(FOLDER / "v2" / f"{name}.sfl", **users_parts(name))


@pytest.fixture(scope="module")
def sparse():
    return sfl.solve(pendulum_windows(True), sfl.Terms(1), noise=NOISE)


@pytest.mark.parametrize(("number", "name"), list(enumerate(KERNELS)))
def test_every_kernel(number, name):
    solver = (FEW, sfl.Exact())[number % 2]
    check(sfl.solve(pendulum_windows(True), KERNELS[name](), noise=NOISE, solver=solver))


@pytest.mark.parametrize("name", ["exact", "sample", "driven", "fitted", "known", "physics"])
def test_saved_models(name):
    check(saved(name), np.vstack([POINTS, [1e-6, -1.0]]))  # Where `positive=True` acts.


def test_digits_that_float32_drops_are_exported():
    with jax.enable_x64(False):
        model = saved("cancelling")
        assert model.is_narrow
        check(model, tolerance=1e-4)


def test_terms_are_readable_and_agree_in_every_form(sparse):
    equations = sparse.equations()
    check(sparse)
    assert f"{equations.terms['x1']['u0']!r}*u[0]" in equations.python()
    expected = np.asarray(sparse([0.3, -0.7], [0.4]))
    at = {"x0": 0.3, "x1": -0.7, "u0": 0.4}
    found = [float(rate.subs(at)) for rate in equations.sympy().values()]
    np.testing.assert_allclose(found, expected)
    assert f"{equations.terms['x1']['u0']:.4g} u_{{0}}" in equations.latex()

    ode = equations.ode()
    assert ode.bind(["x0", "x1", "u0"]).inputs == ("u0",) and len(ode.parameters) == 8
    at |= {key: parameter.value for key, parameter in ode.parameters.items()}
    found = [evaluate(rate, at, np, float) for rate in ode.system.rates.values()]
    np.testing.assert_allclose(found, expected)


def test_inner_numbers_become_parameters_and_a_remainder_stays_open():
    rates = parse_system("dx/dt = sin(1.25*c1)**2\ndc1/dt = exp(-1.25*x)").rates
    rows = {"x": {rates["x"]: 1.0, ONE: 0.5}, "c1": {rates["c1"]: -3.0}}
    ode = Equations.of(rows, {}, {"x": 0.0, "c1": 0.1}, str).ode()
    assert ode.text == "dx/dt = sin(c1_*c1)**2 + c2\ndc1/dt = c3*exp(-c1_*x) + ..."
    assert [each.value for each in ode.parameters.values()] == [1.25, 0.5, -3.0]
    assert isinstance(ode, ODE) and ode.system.open_rows == ["c1"]
    with pytest.raises(ValueError, match="'known' is your own code"):
        saved("known").equations().ode()


@pytest.mark.parametrize("readable", [True, False])
def test_names_are_never_code(sparse, readable):
    names = ('"""\nraise SystemExit #\\', r"\input{x}$_%é")
    model = replace(sparse if readable else saved("driven"), state_names=names, input_names=("np",))
    equations = model.equations()
    check(model)
    assert executed(equations.python())["STATES"] == names
    assert r"\text{\textbackslash{}input\{x\}\$\_\%é}" in equations.latex()
    assert r"\input" not in equations.latex()
    symbols = equations.sympy()[names[1]].free_symbols
    assert sympy.Symbol(names[0] if readable else f"r_{names[1]}") in symbols


def test_equations_survive_pickle_and_copy_without_their_model(sparse):
    equations = replace(sparse, known=lambda x, u: jnp.sin(x)).equations()
    refused = replace(sparse, known=lambda x, u: jnp.sort(x)).equations()
    for duplicate in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        other = duplicate(equations)
        assert (other, other.terms) == (equations, equations.terms) and "np.sin" in other.python()
        with pytest.raises(ValueError, match="uses JAX's `sort`"):
            duplicate(refused).python()


def test_any_callable():
    matrix = np.arange(6.0).reshape(2, 3)

    def rates(t, x, u):
        y = lax.cond(x[0] > 0, lambda: x[::-1], lambda: x.at[1].set(t))
        y = y.at[np.array([0, 0, 2])].add(jax.nn.softplus(x)) + jnp.pad(matrix @ x, (1, 0))
        total, rows = lax.scan(lambda c, z: (c * z + u[0], c), t, x, reverse=True)
        idle = lax.cond(matrix.sum() < 0, lambda: jnp.sort(x), lambda: jax.nn.sigmoid(x))
        return y + total * rows + idle + jax.grad(lambda x: x[np.array([1, 1])].prod())(x)

    exported = executed(numpy_source(rates, "abc", ["u"]))["rates"]
    for x in ([0.5, -1.0, 2.0], [-0.5, 3.0, 0.25]):
        expected = rates(jnp.array(0.7), jnp.array(x), jnp.array([1.5]))
        np.testing.assert_allclose(exported(0.7, x, 1.5), expected)
    with pytest.raises(ValueError, match="one value for each"):
        exported(0.7, [1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match="index that depends on the state"):
        numpy_source(lambda t, x, u: x + x[(t > 0).astype(int)], "ab", [])
