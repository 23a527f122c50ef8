import dataclasses
import json
import os
import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sfl_jax as sfl
from sfl_jax import load, save
from sfl_jax._io.storage import container, schema
from sfl_jax._numerics.trees import as_dtype, replace
from tests.edges import samples
from tests.edges.samples import FOLDER, POINTS, predict, users_parts

FILES = sorted(FOLDER.glob("v*/*.sfl"))
each_file = pytest.mark.parametrize("file", FILES, ids=lambda f: f"{f.parent.name}-{f.stem}")


def sample(name):
    return FOLDER / "v1" / f"{name}.sfl"


def expected(file):
    return np.array(json.loads((file.parent / "predictions.json").read_text())[file.stem])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.sfl"


@each_file
def test_files_of_every_version_predict_as_they_did(file):
    model = load(file, **users_parts(file.stem))
    np.testing.assert_allclose(predict(model), expected(file), rtol=1e-7, atol=1e-8)


@each_file
def test_a_round_trip_changes_nothing(file, path, dtype):
    model = load(file, **users_parts(file.stem))
    save(path, model)
    again = load(path, **users_parts(file.stem))
    assert eqx.tree_equal(again, model, typematch=True, rtol=1e-12)
    assert {leaf.dtype for leaf in jax.tree.leaves(again) if leaf.dtype.kind == "f"} == {dtype}


def test_a_model_straight_from_solve(path, dtype):
    model = sfl.solve(sfl.make_windows(samples.spirals()), sfl.RBF(), sfl.Tikhonov(1e-3))
    save(path, model)
    assert eqx.tree_equal(load(path), model, typematch=True)


def test_a_float64_model_stays_accurate_with_x64_off(path):
    file = sample("cancelling")
    plain = as_dtype(load(file), np.float32)
    with jax.enable_x64(False):
        model = load(file)
        error, plain_error = (np.abs(predict(m) - expected(file)).max() for m in (model, plain))
        save(path, model)
    assert error < 1e-6 < 1e-3 < plain_error
    np.testing.assert_allclose(predict(load(path)), expected(file), atol=1e-6)


def test_a_batch_of_models(path):
    model = load(sample("known"), known=samples.gravity)
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), model)
    save(path, batch)
    assert eqx.tree_equal(jax.device_get(load(path, known=samples.gravity)), batch)


def test_kernels_and_plain_trees_need_no_skeleton(path):
    kernel = 2.0 * sfl.Matern([1.0, 3.0]) + sfl.Polynomial(1)
    tree = {"fields": [load(sample("exact"))], "noise": sfl.Noise(0.1), "step": 3, "z": jnp.ones(2)}
    for saved in (kernel, tree):
        save(path, saved)
        assert eqx.tree_equal(load(path), saved, typematch=True)


def test_a_module_that_holds_a_field(path):
    class Larger(eqx.Module):
        encoder: eqx.nn.MLP
        field: sfl.Field | None

    def larger(seed, field):
        return Larger(eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(seed)), field)

    model = larger(0, load(sample("known"), known=samples.gravity))
    save(path, model)
    for placeholder in (None, load(sample("driven"))):
        assert eqx.tree_equal(load(path, like=larger(1, placeholder), known=samples.gravity), model)
    with pytest.raises(ValueError, match=r"`like=\.\.\.` \(it was Larger\)"):
        load(path, known=samples.gravity)
    with pytest.raises(ValueError, match="built like the saved Larger"):
        load(path, like=model.encoder, known=samples.gravity)
    with pytest.raises(ValueError, match="does not predict what it did"):
        load(path, like=larger(1, None), known=lambda x: -x)


def test_the_filters_and_reports_of_version_1_keep_their_meaning(path):
    old = {"Landweber": {"iterations": 7}, "SpectralCutoff": {"log_lam": 0.0}}
    entries = [{"class": name, "fields": fields} for name, fields in old.items()]
    container.write(path, 1, {"model": {"list": entries}, "rates": None}, b"")
    landweber, cutoff = load(path)
    assert landweber(0.5) == pytest.approx(2 - 2**-6)
    assert cutoff(np.array([0.99, 2])).tolist() == [0, 0.5]
    report = load(sample("fitted")).report
    assert report.rollout_error == report.rollout_errors[report.chosen] > 0


def test_a_new_process_needs_only_the_function(path):
    """It also shows that importing the package loads none of the heavy libraries."""
    save(path, load(sample("known"), known=samples.gravity))
    script = f"""
import sys, jax.numpy as jnp, sfl_jax as sfl
model = sfl.load(sys.argv[1], known=lambda x: jnp.array([x[1], -jnp.sin(x[0])]))
assert not {{"pandas", "matplotlib", "typer"}} & set(sys.modules)
print(model({POINTS.tolist()}).tolist())
"""
    output = subprocess.check_output([sys.executable, "-c", script, path], timeout=200)
    np.testing.assert_allclose(json.loads(output), expected(sample("known")), atol=1e-5)


def test_modules_get_their_saved_leaves_back():
    model = load(sample("modules"), **users_parts("modules"))
    assert (model.known.stiffness, model.kernel.parts[0].width) == (0.75, 3.0)


@pytest.mark.parametrize(
    ("name", "parts", "message"),
    [
        ("known", {}, r"Hand it back.*`known=\.\.\.` \(it was gravity\)"),
        ("physics", {}, r"`J=\.\.\.` \(it was exchange\), `operator=\.\.\.` \(it was divergence\)"),
        ("modules", {}, r"`kernel=.*`custom=\{'tanh\(v\)': \.\.\.\}`.*`known=.*Spring"),
        ("known", {"known": lambda x: 1.1 * samples.gravity(x)}, "does not predict what it did"),
        ("modules", {"known": samples.gravity}, r"built like the saved Spring.*\.stiffness"),
        ("modules", {"known": samples.Spring(np.zeros(2))}, r"has shape \(\)"),
        ("exact", {"known": samples.gravity}, "no use for `known=`"),
        ("known", {"know": samples.gravity}, "no use for `know=`. It takes: known"),
    ],
)
def test_missing_or_wrong_parts_are_named(name, parts, message):
    with pytest.raises(ValueError, match=message):
        load(sample(name), **parts)


def test_two_parts_in_one_role_get_numbers(path):
    class Other(samples.Cauchy):
        key: jax.Array

    def kernels(scale):
        return samples.Cauchy(jnp.array(scale)), Other(
            jnp.array(2 * scale), jax.random.key(int(scale))
        )

    model, (first, second) = load(sample("cancelling")), kernels(3.0)
    model = replace(model, expansion=replace(model.expansion, kernel=first + second + first))
    save(path, model)
    first, second = kernels(1.0)
    assert eqx.tree_equal(load(path, kernel=first, kernel_2=second), model)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left")

    path.write_text("precious")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(path, load(sample("exact")))
    assert path.read_text() == "precious"
    assert list(path.parent.iterdir()) == [path]


def test_saving_follows_a_link_and_keeps_permissions(path):
    path.touch(0o600)
    link = path.with_name("link.sfl")
    link.symlink_to(path)
    save(link, load(sample("exact")))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert load(path).state_names == ("q", "v")


def test_misuse_of_save_is_named(path, unchecked):
    model = load(sample("exact"))
    with pytest.raises(TypeError, match=r"save\(path, model\)"):
        save(model, path)
    with pytest.raises(TypeError, match="under `jit`"):
        jax.jit(lambda model: save(path, model))(model)
    with pytest.raises(OSError, match="create the folder"):
        save(path / "inside.sfl", model)
    with pytest.raises(OSError, match="folder"):
        save(path.parent, model)


@pytest.mark.parametrize("content", [b"t,x\n0,1\n", pickle.dumps({"a": 1}), b"PK\3\4" + bytes(99)])
def test_foreign_files_are_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not a model file"):
        load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    container.write(path, schema.current_version() + 1, {"anything": "new"}, b"")
    with pytest.raises(ValueError, match="Upgrade sfl_jax"):
        load(path)


def test_any_damage_is_reported(path):
    rng, intact = np.random.default_rng(0), sample("exact").read_bytes()
    for place in [*range(64), *rng.integers(len(intact), size=200), len(intact) - 1]:
        head, tail = intact[:place], intact[place + 1 :]
        path.write_bytes(head)
        with pytest.raises(ValueError, match="truncated"):
            load(path)
        flipped = bytes([intact[place] ^ 1 << rng.integers(8)])
        for middle in (flipped, b"", rng.bytes(9)):
            path.write_bytes(head + middle + tail)
            with pytest.raises(ValueError, match=r"truncated|damaged|not a model file"):
                load(path)


def entries(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from entries(node[key])


def test_a_wrong_header_under_a_right_checksum_loads_or_is_refused(path):
    rng, (version, text, arrays) = np.random.default_rng(0), container.read(sample("exact"))
    huge = {"array": "float64", "shape": [2**40, 2**40]}
    odd = [None, -1, 10**30, "object", "os.system", [], {}, [2**62], huge, {"tuple": 3}]
    refused = 0
    for _ in range(300):
        header = json.loads(text)
        places = list(entries(header))
        node, key = places[rng.integers(len(places))]
        node[key] = odd[rng.integers(len(odd))]
        container.write(path, version, header, arrays)
        try:
            load(path)
        except ValueError as error:
            assert "cannot be read" in str(error)
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("name", ["Cauchy", "Popen", "Module"])
def test_only_the_librarys_classes_are_built(path, name):
    header = {"model": {"class": name, "fields": {"width": 1}}, "rates": None}
    container.write(path, 1, header, b"")
    with pytest.raises(ValueError, match=f"no entry {name.lower()}"):
        load(path)


def test_a_migration_brings_an_old_file_up_to_date(path, monkeypatch):
    _, text, arrays = container.read(sample("exact"))
    container.write(path, 1, json.loads(text.replace(b'"RBF"', b'"Gaussian"')), arrays)
    renamed = [lambda name, fields: ("rbf" if name == "gaussian" else name, fields)]
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, *renamed])
    assert eqx.tree_equal(load(path), load(sample("exact")))


@pytest.mark.parametrize("version", range(1, schema.current_version() + 1))
def test_no_kind_changes_without_a_migration(version):
    ones = np.ones((2,), int)
    for name, *keys in map(str.split, (FOLDER / f"v{version}/kinds.txt").read_text().splitlines()):
        values = {key: ones[0] if key == "chosen" else ones for key in keys}
        name, values = schema.migrated(name, values, version)
        assert values.keys() == schema.KINDS[name].fields.keys(), "Append to `schema.MIGRATIONS`."


def test_every_stored_class_has_a_kind_with_all_its_fields():
    classes = schema.library_classes()
    assert len(classes) == len(set(filter(schema.is_library_class, schema.subclasses(eqx.Module))))
    listed = {classes[kind.class_name]: set(kind.fields.values()) for kind in schema.KINDS.values()}
    for cls in samples.stored_classes() | listed.keys():
        assert listed.get(cls) == {f.name for f in dataclasses.fields(cls)}, "Mend kinds.toml."


def test_renaming_a_class_and_its_fields_leaves_the_file_as_it_was(path, monkeypatch):
    class Ridge(eqx.Module):
        strength: jax.Array

    Ridge.__module__ = "sfl_jax._renamed"
    save(path, sfl.Tikhonov(0.5))
    before = path.read_bytes()
    monkeypatch.setitem(schema.KINDS, "tikhonov", schema.Kind("Ridge", {"log_lam": "strength"}))
    assert load(path).strength == np.log(0.5)
    save(path, load(path))
    assert path.read_bytes() == before
