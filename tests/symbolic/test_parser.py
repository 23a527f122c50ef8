"""The text of an `ODE`: what it means, what is refused, and how."""

import json
import math
import random
import re
import time

import numpy as np
import pytest
import sympy

from sfl_jax._symbolic import ODE, Equations, Parameter, as_sympy, as_text, evaluate, quoted
from sfl_jax._symbolic.source import readable_source

AT = {"x": 0.7, "a": 1.3, "b": -0.4}
WORDS = "x y k u t pi e dx/dt dy/dt x(0) std(y) Parameter low fixed True inf sin max known lambda"
SIGNS = "0 1 2.5 1e999 1e-400 . ... + - * / ** ^ ( ( ) ) , = = += < >= # ` \\ ' [ ² : ·"
PIECES = [*WORDS.split(), *SIGNS.split(), "\n", "\n", " ", "\0", "\ud800", "`a b`", "u(t - 1)"]
MODEL = (
    "dx/dt = - k * x + u ( t - d ) + ... \n dy/dt = sin ( x ) / z \n z = 1 + y ** 2 \n "
    "x ( 0 ) = 1 \n x ( 2 , 3 ) += k \n k = Parameter ( 2 , low = 0 ) \n std(y) = 0.1"
).replace("x ( ", "x(")


def rate(text):
    return ODE(f"dx/dt = {text}").system.rates["x"]


def equations_of(text):
    system = ODE(text).system
    rows = {key: {value: 1.0} for key, value in system.rates.items()}
    return Equations.of(rows, {}, dict.fromkeys(rows, 0.0), str, system.definitions)


def random_text(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(["x", "a", "b", "2", "0.5", "-3", "x"])
    a, b = random_text(rng, depth - 1), random_text(rng, depth - 1)
    forms = ["{} + {}", "{} - {}", "{}*{}", "{}/{}", "-{}", "({})**2", "({})*({})", "{} - ({})"]
    forms += ["{}/({})", "abs({})**{}", "sin({})", "max({}, {})", "({} < {})", "-({})**-1"]
    return rng.choice(forms).format(a, b)


def check_meaning(seed):
    """Python's own reading of the text is the truth."""
    text = random_text(random.Random(seed), 4)
    try:
        expected = float(eval(text, {"sin": math.sin, **AT}))
        parsed = rate(text)
    except (ArithmeticError, TypeError):
        return 0
    rates = {"x": parsed}
    exec(readable_source(rates, ["a", "b"]), scope := {})
    symbolic = sympy.lambdify(list(AT), as_sympy(parsed), [{"Heaviside": np.heaviside}, "numpy"])
    with np.errstate(all="ignore"):
        found = [evaluate(each, AT, np, float) for each in (parsed, rate(as_text(parsed)))]
        found += [scope["rates"](0, AT["x"], [AT["a"], AT["b"]])[0], symbolic(*AT.values())]
    assert found == pytest.approx([expected] * 4, rel=1e-9, abs=1e-9), text
    return 1


def check_mutant(seed):
    rng = random.Random(seed)
    words = MODEL.split(" ")
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(words))
        words[at : at + rng.randint(0, 2)] = rng.choices(PIECES, k=rng.randint(0, 2))
    text = " ".join(words)
    try:
        ode = ODE(text)
    except ValueError as error:
        found = re.match(r"Line (\d+), column (\d+): .{10}", str(error))
        assert found or "needs from 1 to" in str(error), (text, error)
        assert not found or int(found[2]) <= len(text.split("\n")[int(found[1]) - 1]) + 1, text
        return 0
    try:
        ode.bind(["y", "u"])
    except ValueError:
        return 0
    return 1


def test_every_form_means_what_python_means():
    assert sum(map(check_meaning, range(150))) > 120


def test_damaged_text_is_accepted_or_refused_with_its_place():
    assert 10 < sum(map(check_mutant, range(400))) < 200


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dx/dt = 2x", "1, column 10: an operator is missing"),
        ("\ndx/dt = (x + 1", "2, column 9: the brackets"),
        ("dx/dt = x²", "column 10: '²' is not allowed"),
        ("dx/dt = x.real", "column 10: '.' is not allowed"),
        ("dx/dt = sine(x)", "no function 'sine'. Did you mean 'sin'"),
        ("dx/dt = x/0", "column 11: this divides by zero"),
        ("dx/dt = x*9**9**9", "column 11: this is not a finite"),
        ("dx/dt = known - x", "column 9: `known` stands for Python"),
        ("dx/dt = a\na = b\nb = a", "defined by itself"),
        ("dx/dt = k\nk = Parameter(low=0, low=1)", "2, column 5: .* given twice"),
        ("dx/dt = k\nk = Parameter(low=3)", "2, column 1: .* from `low` to `high`"),
        ("dx/dt = x\nk = Parameter()", "2, column 1: the equations do not use 'k'"),
        ("dx/dt = k(t)*x", "column 9: 'k' is written as a function of time"),
        ("dx/dt = x(t - 1)", "only an input can be delayed"),
    ],
)
def test_bad_text_gets_its_place_and_cause(text, message):
    with pytest.raises(ValueError, match=f"^Line .*{message}"):
        ODE(text).bind(["x"])


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("dprey/dt = -k*pray", "prey"),
        ("dblood/dt = -k*Blood", "blood"),
        ("dx/dt = alhpa*x - alpha", "alpha"),
        ("dx/dt = gamma*x - gamme", "gamma"),
        ("dx/dt = Vmax*x - vmax", "Vmax"),
        ("dx/dt = k_cat*x - kcat", "k_cat"),
        ("dx/dt = growth*x - grwth", "growth"),
        ("dx/dt = x/(km + x)\nKm = Parameter()", "Km"),
        ("dx/dt = x1\ndx1/dt = x2\ndx2/dt = x3", "x2"),
        ("dx/dt = sin(time)", "t"),
        ("dx/dt = e**x", "exp"),
    ],
)
def test_a_slip_is_no_parameter(text, meant):
    with pytest.raises(ValueError, match=f"^Line .* Did you mean '{meant}"):
        (ode := ODE(text)).bind(list(ode.system.rates))


@pytest.mark.parametrize("declare", [False, True])
def test_ordinary_names_are_parameters(declare):
    names = "k1 k2 k12 k21 k_on k_off k_in k_out Km ka ke V K k x0 Vmax Vmin alpha beta "
    names += "eta zeta theta beta_x beta_y deltaA deltaB kcatf kcatr kRNA e mu_max k_syn k_deg"
    first, *others = names.split()
    for k in range(len(others) if declare else 1):
        text = f"dx/dt = {' + '.join([first, *others])}\ndmRNA/dt = x"
        ode = ODE(text, **dict.fromkeys(others[k : k + declare], 1.0))
        assert len(ode.bind(["x"]).parameters) == len(others) + 1
    assert ODE("dheat/dt = Heat(t) - heat").bind(["heat", "Heat"]).inputs == ("Heat",)


def test_published_models_need_no_declarations(shared_data):
    for file in ("mechanistic.json", "magi.json"):
        for problem in json.loads((shared_data / file).read_text()):
            states, observed = problem["states"], problem.get("observables", {})
            lines = [f"d{x}/dt = {rhs}" for x, rhs in zip(states, problem["rhs"], strict=True)]
            lines += [f"{y} = {v['formula']}" for y, v in observed.items() if y not in states]
            for condition in list(problem.get("conditions", {}).values())[:1]:
                lines += [f"{x}(0) = {x0}" for x, x0 in zip(states, condition["x0"], strict=True)]
            assert ODE("\n".join(lines)).bind(list(observed) or states).parameters


@pytest.mark.parametrize(
    "name", ["a b", "a`b\\", "#\n", "x²", "k·x", "known", "2", "θ", "sin", "क्षि"]
)
def test_any_name_can_be_written(name):
    assert list(ODE(f"d{quoted(name)}/dt = -{quoted(name)}").system.rates) == [name]
    delayed = rate(f"`{quoted(name).removeprefix('`').removesuffix('`')}`(t - 2)")
    assert delayed.value == name and rate(as_text(delayed)) == delayed


def test_an_ode_prints_as_text_that_reads_back():
    ode = ODE("dx/dt = -k·x + c", k=Parameter(2, low=0, prior=(2, 1), per_run=True), c=3)
    assert ODE(repr(ode)).parameters == ode.parameters


def chain(form, length, first="x"):
    lines = [f"a{k + 1} = {form.replace('@', f'a{k}')}" for k in range(length)]
    return "\n".join([f"dx/dt = a{length}", f"a0 = {first}", *lines])


HUGE = {
    "brackets": "dx/dt = " + "(" * 9000 + "x" + ")" * 9000,
    "signs": "dx/dt = " + "-" * 19_000 + "x",
    "powers": "dx/dt = x" + "**x" * 9000,
    "sum": "dx/dt = x" + "+x" * 9000,
    "backticks": "dx/dt = " + "`\\" * 24_000,
    "name": "dx/dt = " + "ab" * 20_000 + "(x)",
    "jumps": f"dx/dt = x\nx({','.join(map(str, range(999)))}) += x" + "+x" * 400,
    "parameters": "dx/dt = " + "+".join(f"k{k}" for k in range(500)),
    "characters": "dx/dt = x" + " " * 50_000,
    "doubling": chain("@*sin(@)", 45),
    "long chain": chain("sin(@)", 600),
    "tower": chain("(@ + @)**64", 9),
}


@pytest.mark.parametrize("name", HUGE)
def test_limits_hold_and_are_quick(name):
    began = time.process_time()
    with pytest.raises(ValueError, match=r"may|not allowed|too long|too large|written out"):
        equations_of(HUGE[name]).sympy()
    assert time.process_time() - began < 15


@pytest.mark.parametrize("form", ["max(@, 1)", "(@ < 1)", "abs(@)", "9**@", "exp(@)", "sqrt(@)"])
def test_what_is_within_the_limits_is_quick_in_sympy(form):
    began = time.process_time()
    for first in ("x", "9"):
        assert equations_of(chain(form, 45, first)).sympy()["x"].args
        assert equations_of(chain(form, 45, first)).latex().count("&=") == 47
        equations_of("dx/dt = " + nested(form, 45, "x")).latex()
    assert time.process_time() - began < 15


def nested(form, depth, text):
    for _ in range(depth):
        text = form.replace("@", text)
    return text
