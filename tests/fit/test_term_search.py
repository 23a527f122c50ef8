"""The search on problems that are written down directly, so that nothing has to be compiled."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import eye_array, random_array

from sfl_jax._fit.terms import search as search_module
from sfl_jax._fit.terms.certainty import certainty
from sfl_jax._fit.terms.guesses import guesses
from sfl_jax._fit.terms.library import DefaultLibrary
from sfl_jax._fit.terms.projection import Equation
from sfl_jax._fit.terms.reduction import Budget, Nuisance, reduced
from sfl_jax._fit.terms.rivals import Rival, doubts
from sfl_jax._fit.terms.search import EquationSearch
from sfl_jax._fit.terms.selection import sure_rows
from sfl_jax._fit.terms.subsets import Search
from sfl_jax._fit.terms.variables import TERM_SLOTS, Term, variables_of
from sfl_jax._fit.terms.whitened import LinearMap
from sfl_jax._kernels import Points, Scales
from sfl_jax._symbolic import ODE, as_text, evaluate, name, total

COUNT = 320


def setting(x, outputs, inputs=0, positive=()):
    states = x.shape[1] - inputs
    points = Points(x[:, :states], x[:, states:])
    library = DefaultLibrary(Scales(x.mean(0), x.std(0), np.ones(outputs), points), outputs)
    library = library._replace(positive=positive)
    return library, library.table(points), points


def found(field, low, high, noise=0.003, inputs=0, positive=(), remainders=True):
    """From noisy values of the field: its equation, as the search and as the kernel have it."""
    rng = np.random.default_rng(0)
    x = rng.uniform(low, high, (COUNT, len(low)))
    rates = np.column_stack(field(*x.T))
    amplitude, outputs = np.sqrt(np.mean(rates**2, axis=0)), rates.shape[1]
    labels = rates / amplitude + noise * rng.normal(size=rates.shape)
    own = np.tile(np.eye(16 * outputs) / noise, (COUNT // 16, 1, 1))
    whole = LinearMap(eye_array(COUNT), own, 0 * own, np.eye(outputs), labels)
    library, table, _ = setting(x, outputs, inputs, positive)
    gaps = np.sum((table.w[:, :, None] - table.w[:, None]) ** 2, axis=0)
    spectrum, axes = np.linalg.eigh(np.exp(-gaps / 0.5))
    smooth = np.tile((axes[:, -60:] * np.sqrt(np.abs(spectrum[-60:]))).T, (outputs, 1, 1))
    equation = EquationSearch(whole, table, smooth, remainders).equation([()], range(outputs))
    return equation, library.kernel(equation, table, amplitude)


def rows_of(kernel, names):
    """Each output's terms, with their coefficients."""
    variables = [name(each) for each in names]
    return [
        {n[1]: n[0] * c for n, c in zip(kernel.names(variables, o), row, strict=False) if n and c}
        for o, row in enumerate(kernel.coefficients)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_the_subset_with_the_best_evidence(seed):
    rng, count = np.random.default_rng(seed), 8
    design = rng.normal(size=(count, 30)) + rng.normal(size=30)  # Correlated columns.
    labels = 2 * design[:3].T @ rng.normal(size=3) + rng.normal(size=30)

    def score(subset):
        covariance = np.eye(30) + design[list(subset)].T @ design[list(subset)]
        fit = labels @ np.linalg.solve(covariance, labels) + np.linalg.slogdet(covariance)[1]
        return fit + 3 * len(subset) - 2 * np.log(math.factorial(len(subset)))

    subsets = [s for size in range(count + 1) for s in itertools.combinations(range(count), size)]
    search = Search(design, labels, np.full(count, 3.0), np.zeros(count, int), count)
    best, chosen = (
        min(subsets, key=score),
        search.best_of([frozenset({7}), frozenset(range(count))]),
    )
    assert sorted(chosen) == list(best) and search.score(chosen) == pytest.approx(score(best))
    near = [s for s in map(frozenset, subsets) if 0 < max(len(s - chosen), len(chosen - s)) < 2]
    expected = sorted((s for s in near if score(s) < score(best) + 30), key=score)
    assert search.neighbours(chosen, 30, 100) == [expected]


def test_a_reduced_problem_has_the_evidence_of_the_whole():
    rng = np.random.default_rng(0)
    own, carried = rng.normal(size=(2, 5, 8, 8)) / 3
    forcing, mixing = random_array((20, 12), density=0.5, rng=rng).tocsr(), rng.normal(size=(2, 2))
    whole = LinearMap(forcing, own, carried, mixing, rng.normal(size=(20, 2)))
    lower = np.eye(40) + np.block([[carried[i] * (i == j + 1) for j in range(5)] for i in range(5)])
    blocks = np.block([[own[i] * (i == j) for j in range(5)] for i in range(5)])
    whiten, other = (
        np.linalg.solve(lower, blocks),
        Nuisance(rng.normal(size=40), rng.normal(size=(3, 40))),
    )
    functions = rng.normal(size=(4, 12))
    design = whiten @ np.kron(forcing.toarray(), mixing[:, :1]) @ functions.T
    labels = whiten @ whole.raw_labels.ravel() - other.mean
    precision = np.linalg.inv(np.eye(40) + other.rows.T @ other.rows)

    small = reduced(whole, {0: functions}, [other], Budget(1))
    images = small.image(0, functions)
    np.testing.assert_allclose(images @ images.T, design.T @ precision @ design, rtol=1e-8)
    np.testing.assert_allclose(images @ small.labels, design.T @ precision @ labels, rtol=1e-8)


def test_every_kind_of_variable_prints_as_it_evaluates_and_has_the_right_slopes():
    x = np.random.default_rng(0).uniform([0.5, -2, 300], [3, 2, 340], (40, 3))
    library, table, points = setting(x, 1)
    values = jax.jit(lambda kernel: kernel.values(jax.tree.map(jnp.asarray, points))[0])
    for variable in {(each.form, each.parameters[-1]): each for each in guesses(table)}.values():
        terms = Term(0, (1,), (variable,)), Term(0, (), (variable, variable))

        def field(each, terms=terms):
            return 2 * table.w[1] * each.values + 3 * each.values**2

        kernel = library.kernel(
            Equation(terms, np.array([2.0, 3.0]), np.zeros(1)), table, np.ones(1)
        )
        (row,) = rows_of(kernel, "abc")
        printed = evaluate(
            total(c * t for t, c in row.items()), dict(zip("abc", x.T, strict=True)), np, float
        )
        np.testing.assert_allclose(printed, field(variable), rtol=1e-6, atol=1e-9)
        columns = np.asarray(values(kernel))
        np.testing.assert_allclose(
            columns[:, :TERM_SLOTS] @ kernel.coefficients[0], field(variable)
        )
        for k, step in enumerate(1e-8 * np.eye(sum(variable.free))):
            slope = (field(variable.moved(step)) - field(variable.moved(-step))) / 2e-8
            assert np.abs(columns[:, TERM_SLOTS + k] - slope).max() < 1e-3 * np.abs(slope).max()


@pytest.mark.parametrize(
    ("field", "low", "high", "expected"),
    [
        (lambda x, y: [0.4 - np.sin(y - x)], [-3, -3], [3, 3], ["1", "sin(y - x)"]),
        (lambda x, y: [y / np.hypot(x, y) ** 3], [0.3, -2], [2, 2], ["y/(x**2 + y**2)**1.5"]),
        (lambda x, y: [2 - x**2 - y**2], [-2, -2], [2, 2], ["1", "x**2", "y**2"]),
        (lambda x, y: [np.sqrt(x) - 0.01 * y], [0, 0], [5, 90], ["y", "sqrt(x)"]),
        (lambda x, y: [x * y - 2 * y * np.cos(x)], [-3, -1], [3, 1], ["x*y", "y*cos(x)"]),
    ],
)
def test_equations_come_out_as_a_person_would_write_them(field, low, high, expected):
    (row,) = rows_of(found(field, low, high)[1], "xy")
    assert list(map(as_text, row)) == expected


@pytest.mark.parametrize(
    ("field", "low", "high"),
    [
        (lambda x, y: [1 / (1 + np.exp(1 - 3 * x + 2 * y)) - x], [-1, -1], [1, 1]),
        (lambda x, y: [4e8 * x * np.exp(-6000 / y) + 3 - y / 100], [0.1, 290], [1, 340]),
        (lambda x, y: [x * y / (0.5 + x + x**2 / 3) - 0.3 * y], [0.1, 0.3], [7, 3]),
        (lambda x, y: [2 * y**3.4 / (0.6 + y**3.4) - x], [0, 0], [2, 2]),
    ],
)
def test_an_equation_holds_beyond_its_data(field, low, high):
    (row,) = rows_of(found(field, low, high)[1], "xy")
    rate = total(c * t for t, c in row.items())
    far = np.random.default_rng(1).uniform(low, 1.5 * np.array(high) - 0.5 * np.array(low), (50, 2))
    printed, true = evaluate(rate, {"x": far[:, 0], "y": far[:, 1]}, np, float), field(*far.T)[0]
    assert np.std(printed - true) < 0.01 * np.std(true)
    ODE(f"dx/dt = {as_text(rate)}\ndy/dt = 0")


def test_one_rate_serves_two_equations_among_ten_variables():
    def field(*x):
        rate = x[2] * x[7] / (0.7 + x[2] + 0.3 * x[5])
        return [x[0] - 2 * rate, 1.2 * rate - 0.4 * x[9]]

    equation, _ = found(field, [0.1] * 10, [3] * 10)
    (shared,) = variables_of(equation.terms)
    assert len(equation.terms) == 4 and sorted(shared.coordinates) == [2, 5]
    assert not equation.gates.any()


def test_a_positive_state_has_an_equation_that_stops_at_zero_unless_the_data_insists():
    def terms(field, low, **options):
        (row,) = rows_of(found(field, [low, 1], [3, 2], noise=0.1, **options)[1], "xy")
        return list(map(as_text, row))

    # The state hardly varies, so the data cannot see that the loss is in proportion to it.
    assert terms(lambda x, y: [-x * y], 2.97) == ["y"]
    assert terms(lambda x, y: [-x * y], 2.97, positive=((0, 0),)) == ["x*y"]
    assert terms(lambda x, y: [x - 1], 0, positive=((0, 0),)) == ["1", "x"]


def test_an_input_stays_outside_the_derived_variables():
    equation, _ = found(
        lambda x, u: [u * np.tanh(2 * x) + np.sin(2 * u)],
        [-2, -2],
        [2, 2],
        0.1,
        inputs=1,
        remainders=False,
    )
    assert all(term.monomial.count(1) < 2 for term in equation.terms)
    assert {k for each in variables_of(equation.terms) for k in each.coordinates} == {0}


def test_a_row_without_an_equation_keeps_the_kernel_and_the_search_ends(monkeypatch):
    rng = np.random.default_rng(3)
    centres, heights = rng.uniform(-1, 1, (2, 25, 1)), rng.normal(size=25)

    def field(x, y):
        return [x * y - x, heights @ np.exp(-4 * ((x - centres[0]) ** 2 + (y - centres[1]) ** 2))]

    calls = itertools.count()
    spend = Budget.spend
    monkeypatch.setattr(Budget, "spend", lambda *args: (next(calls), spend(*args)))
    monkeypatch.setattr(search_module, "_WORK", 600)
    equation, kernel = found(field, [-1, -1], [1, 1], noise=0.02)
    assert equation.gates[0] == 0 and equation.gates[1] > 0
    assert list(map(as_text, rows_of(kernel, "xy")[0])) == ["x", "x*y"]
    assert next(calls) < 2500


def test_rivals_give_the_probabilities_and_variance_of_the_model_average():
    _, table, _ = setting(np.random.default_rng(0).uniform(1, 2, (30, 2)), 1)
    one, x, y = Term(0, ()), Term(0, (0,)), Term(0, (1,))
    rivals = [
        Rival(-2 * np.log(0.6), (one, x), np.array([1.0, 2.0])),
        Rival(-2 * np.log(0.3), (one, y), np.array([1.5, 1.0])),
        Rival(-2 * np.log(0.1), (x,), np.array([2.2])),
    ]
    terms, probabilities, differences = doubts((one, x), rivals, table, 4)
    assert dict(zip(terms, probabilities, strict=True)) == pytest.approx({one: 0.9, x: 0.7, y: 0.3})
    (a, b), values = table.w, np.array([term.values(table) for term in terms])
    expected = 0.3 * (0.5 + b - 2 * a) ** 2 + 0.1 * (0.2 * a - 1) ** 2
    np.testing.assert_allclose(np.sum((differences @ values) ** 2, axis=0), expected, rtol=1e-8)
    library, _, _ = setting(table.w.T * table.unit, 1)
    kernel = library.kernel(Equation((one, x), np.ones(2), np.zeros(1)), table, np.ones(1))
    rivals[2] = rivals[2]._replace(terms=(one,))
    doubted = library.with_rivals(kernel, table, [rivals], np.ones(1))
    expected = "Terms of dx/dt. Certain: 1. Uncertain: x (60%). Runners-up: y (30%)."
    assert certainty(doubted, ["dx/dt"], "xy") == expected


def test_only_a_row_without_close_rivals_is_sure():
    library, table, _ = setting(np.random.default_rng(0).uniform(1, 2, (30, 2)), 3)
    terms = tuple(Term(o, (0,)) for o in range(3))
    kernel = library.kernel(Equation(terms, np.ones(3), np.zeros(3)), table, np.ones(3))
    rivals = [
        [Rival(0.0, (terms[o],), np.ones(1)), Rival(gap, (Term(o, (1,)),), np.ones(1))]
        for o, gap in enumerate([9.0, 2.0])
    ]
    doubted = library.with_rivals(kernel, table, [*rivals, []], np.ones(3))
    assert sure_rows(doubted).tolist() == [True, False, False]


def test_a_step_that_starts_from_rest_is_an_unlikely_factor():
    rng, step = np.random.default_rng(0), 1.0 * (np.arange(100) >= 20)
    response = step * rng.normal(size=100) + 0.01 * rng.normal(size=100)
    _, table, _ = setting(np.column_stack([response, rng.normal(size=100), step]), 1, inputs=1)
    assert table.cost((0, 2)) > table.cost((1, 2)) + 20
    assert table.cost((1, 2)) == table.cost((0, 1))
