"""Terms inside a law: the search's map, the kernel and the printed rates are one field."""

import jax
import numpy as np
import pytest
from scipy.sparse import eye_array

import sfl_jax as sfl
from sfl_jax._fit.terms.damping import Damping
from sfl_jax._fit.terms.guesses import guesses
from sfl_jax._fit.terms.laws import Law, takes_terms
from sfl_jax._fit.terms.library import DefaultLibrary
from sfl_jax._fit.terms.moves import summed
from sfl_jax._fit.terms.projection import Equation, fitted
from sfl_jax._fit.terms.reduction import Budget, reduced, smooth_functions
from sfl_jax._fit.terms.search import EquationSearch
from sfl_jax._fit.terms.variables import TERM_SLOTS, Term
from sfl_jax._fit.terms.whitened import LinearMap
from sfl_jax._kernels import Points, Scales
from sfl_jax._models.lawful_equations import spelling
from sfl_jax._symbolic import as_text, evaluate, name, total
from sfl_jax._symbolic.algebra import derivative, expanded, terms_of
from tests.physics.common import FLIP, J, R

COUNT, NOISE = 160, 0.01
TURNS = [[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in np.arange(3) * 2 * np.pi / 3]


def setting(kernel, field, inputs=0):
    """The problem of noisy values of the field."""
    rng = np.random.default_rng(0)
    z = rng.uniform(-1.5, 1.5, (COUNT, 2 + inputs))
    nodes, rates = Points(z[:, :2], z[:, 2:]), np.column_stack(field(*z.T))
    scales = Scales(z.mean(0), z.std(0), np.ones(2), nodes)
    own = np.tile(np.eye(32) / NOISE, (COUNT // 16, 1, 1))
    labels = rates + NOISE * rng.normal(size=rates.shape)
    law = Law.of(kernel, scales)
    probes, whole = law.probed(
        kernel, nodes, LinearMap(eye_array(COUNT), own, 0 * own, np.eye(2), labels)
    )
    library = DefaultLibrary(scales, len(law.amplitude), law)
    return library, library.table(probes), whole, nodes


@pytest.mark.parametrize(
    ("kernel", "field", "inputs", "expected"),
    [
        (
            sfl.PortHamiltonian(J, R),
            lambda x, y, u: (y, -np.sin(x) - 0.15 * y + x * u),
            1,
            [{"y"}, {"y", "sin(x)", "x*u"}],
        ),
        (
            sfl.CurlFree(),
            lambda x, y: (x - x**3 + y / 2, x / 2 - y),
            0,
            [{"x", "y", "x**3"}, {"x", "y"}],
        ),
        (
            sfl.Equivariant(TURNS),
            lambda x, y: (x**2 - y**2 - x, -2 * x * y - y),
            0,
            [{"x", "x**2", "y**2"}, {"y", "x*y"}],
        ),
        (
            sfl.Equivariant(FLIP, inputs=[1, -1]),
            lambda x, y, u: (y, u - np.sin(x)),
            1,
            [{"y"}, {"u", "sin(x)"}],
        ),
    ],
)
def test_the_search_finds_terms_that_obey_the_law(kernel, field, inputs, expected):
    library, table, whole, nodes = setting(kernel, field, inputs)
    outputs, law = library.outputs, library.law
    smooth = np.broadcast_to(table.w, (outputs, *table.w.shape))
    search = EquationSearch(whole, table, smooth, allows_remainders=False, effort=0.2)
    terms = library.kernel(search.equation([()], range(outputs)), table, law.amplitude)
    lawful, true = law.holding(kernel, terms, inputs), np.column_stack(field(*nodes.joined.T))

    weights = np.zeros(terms.weights.shape)
    weights[:, :TERM_SLOTS] = terms.coefficients / (terms.weights[:, :TERM_SLOTS] + 1e-300)
    rates = jax.jit(lambda k, at: k.combined(at, at, weights.reshape(1, -1, 1)))(lawful, nodes)
    np.testing.assert_allclose(rates, true, atol=2 * NOISE)

    variables, rows = list(map(name, "xyu"[: 2 + inputs])), {}
    in_rates = spelling(lawful.drift, np.eye(2), variables[:2], variables[2:], nodes)
    for output, k in np.argwhere(terms.coefficients):
        factor, term = terms.names(variables, output)[k]
        for part, direction in in_rates(output, term).items():
            rows[part] = rows.get(part, 0) + factor * terms.coefficients[output, k] * direction
    assert [{as_text(t) for t, c in rows.items() if c[k]} for k in range(2)] == expected
    values = dict(zip("xyu", np.asarray(nodes.joined).T, strict=False))
    printed = sum(np.outer(evaluate(t, values, np, float), c) for t, c in rows.items())
    np.testing.assert_allclose(printed, rates, atol=1e-9)


def test_the_slope_of_every_kind_of_potential_is_written_out():
    library, table, _, _ = setting(sfl.CurlFree(), lambda x, y: (x, y))
    z = np.random.default_rng(1).uniform([0.5, -2], [3, 2], (40, 2))
    table = library.table(Points(z, z[:, :0]))
    x, y = name("x"), name("y")
    for variable in {(each.form, each.parameters[-1]): each for each in guesses(table)}.values():
        equation = Equation((Term(0, (1,), (variable,)),), np.ones(1), np.zeros(1))
        term = library.kernel(equation, table, np.ones(1)).names([x, y], 0)[0][1]
        for along, step in zip((x, y), 1e-6 * np.eye(2), strict=True):
            slope = total(c * t for t, c in terms_of(derivative(expanded(term), along)).items())
            ahead, behind, written = (
                evaluate(each, dict(zip("xy", (z + shift).T, strict=True)), np, float)
                for each, shift in ((term, step), (term, -step), (slope, 0))
            )
            np.testing.assert_allclose(
                written, (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-6 * np.abs(ahead).max()
            )


def test_the_waves_of_a_potential_are_found_together():
    def field(x, y):
        return 1.2 * np.sin(x) + 0.7 * np.sin(x - y), 0.9 * np.sin(y) - 0.7 * np.sin(x - y)

    _, table, whole, _ = setting(sfl.CurlFree(), field)
    problem = reduced(whole, {0: smooth_functions(table.w, 60)}, [], Budget(0))
    terms = summed(fitted(problem, table, (), 0), guesses(table))
    assert [term.monomial for term in terms] == [()] * 3
    assert sorted(term.derived[0].coordinates for term in terms) == [[0], [0, 1], [1]]


def test_the_slope_of_a_squared_denominator_is_not_multiplied_out():
    x = name("x")
    (slope,) = terms_of(derivative(expanded(1 / (2 + x**2) ** 2), x))
    assert as_text(slope) == "x/(2 + x**2)**3"


@pytest.mark.parametrize("friction", [(0, 0), (0, 0.3), (0.2, 0.3)])
def test_only_the_damping_that_the_data_needs_is_kept(friction):
    kernel = sfl.PortHamiltonian(J)
    library, table, whole, nodes = setting(
        kernel, lambda x, y: (y - friction[0] * x**3, -(x**3) - friction[1] * y)
    )
    coefficients = table.unit ** [4, 2] / [4, 2] / library.law.amplitude[0]
    energy = Equation((Term(0, (0,) * 4), Term(0, (1, 1))), coefficients, np.zeros(1))
    selected, _ = Damping(kernel, library.law, table, whole, nodes).selected(energy)
    np.testing.assert_allclose(selected.R, np.diag(friction), rtol=0.02)


def test_a_prior_that_the_user_chose_is_not_replaced_by_terms():
    assert takes_terms(sfl.DivergenceFree())
    assert not takes_terms(sfl.PortHamiltonian(J, kernel=sfl.RBF()))
    assert not takes_terms(sfl.PortHamiltonian(J, gain=sfl.Polynomial(0)))
