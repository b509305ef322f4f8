import pickle
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import abreast as ab
from abreast import nn
from abreast.storage._file import Reader
from tests.helpers import assert_close, keys, normal

X = normal(0, 2, 3)
FORMAT_1 = Path(__file__).parent / "format_1.safetensors"


def zeroed(tree):
    return jax.tree.map(lambda x: jnp.zeros_like(x) if eqx.is_array(x) else x, tree)


def format_1_value():
    """What the file of format 1 holds. Neither may ever change."""
    dense = nn.Dense(3)
    model = nn.Serial(dense, nn.BatchNorm(name="norm"), dense).init(X)
    model = jax.tree.map(lambda w: jnp.arange(w.size, dtype=w.dtype).reshape(w.shape), model)
    items = [
        {"body": jnp.ones(2), "w": jnp.full(n, i, jnp.bfloat16)} for i, n in enumerate([1, 2, 1])
    ]
    members = ab.Members(items, shared=lambda path: "body" in path)
    return {"model": model, "members": members, "key": jax.random.key(7), "step": 12}


def test_format_1_opens():
    expected = format_1_value()
    assert_close(ab.load(FORMAT_1, {**zeroed(expected), "step": 0}), expected)


@pytest.mark.parametrize(
    "value",
    [
        X.T,
        {"a": X.astype(jnp.bfloat16), "b": [jnp.array(True), jnp.ones((0, 2), jnp.int8)]},
        (keys(2), jax.random.key(1, impl="rbg"), jnp.array(1 + 2j), X.astype(jnp.float8_e4m3fn)),
        eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0)),
        ab.Members([ab.Members([X, X[0]]), ab.Members([X + 1, X[1]])]),
    ],
)
def test_round_trips(tmp_path, value):
    ab.save(tmp_path / "f", value)
    loaded = ab.load(tmp_path / "f", zeroed(value))
    assert_close(loaded, value, 0)
    ours, theirs = (filter(eqx.is_array, jax.tree.leaves(tree)) for tree in (loaded, value))
    assert list(map(jax.typeof, ours)) == list(map(jax.typeof, theirs))


def test_numpy_arrays_keep_their_order_and_precision(tmp_path):
    value = np.random.default_rng(0).random((3, 4)).T
    ab.save(tmp_path / "f", value)
    assert (ab.load(tmp_path / "f", np.zeros((4, 3))) == value).all()


def test_one_member_is_read_alone(tmp_path, monkeypatch):
    models = [nn.Dense(width).init(X, i) for i, width in enumerate([2, 5, 2, 2])]
    members, sizes, read = ab.Members(models), [], Reader.read
    ab.save(tmp_path / "f", members)
    assert_close(ab.load(tmp_path / "f", jax.eval_shape(lambda: members)), members)
    monkeypatch.setattr(Reader, "read", lambda *args: sizes.append(read(*args).size) or read(*args))
    assert_close(ab.load(tmp_path / "f", models[0], member=3), models[3])
    assert sorted(sizes) == [2, 6]
    assert_close(ab.load(tmp_path / "f", members, member=-3), models[1])
    with pytest.raises(IndexError, match="holds 4 members"):
        ab.load(tmp_path / "f", models[0], member=4)
    with pytest.raises(ValueError, match="holds a Members"):
        ab.load(tmp_path / "f", models[0])


def test_a_model_reopens_from_its_saved_signature(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    net = nn.Serial(nn.Add(), nn.Dense(2), nn.BatchNorm())
    _, model = net.init((X, X), 3).apply((X, X), training=True)
    model.save("~/new folder/modèle.safetensors")
    assert_close(net.init_from_file(tmp_path / "new folder" / "modèle.safetensors"), model)
    fresh = net.init_from_file("~/new folder/modèle.safetensors", weights_only=True)
    assert_close((fresh.weights, fresh.state), (model.weights, net.init((X, X)).state))


@pytest.mark.parametrize(
    ("widths", "message"),
    [
        ([3, 5], r"shape \(3,\) at .weights\['1/b'\], where float32 of shape \(5,\)"),
        ([3, 3, 3], r"nothing at .weights\['2/b'\], where shape \(3,\)"),
        ([3], r"holds .weights\['1/b'\] and 1 more"),
    ],
)
def test_another_model_is_refused(tmp_path, widths, message):
    nn.Serial(nn.Dense(3), nn.Dense(3)).init(X).save(tmp_path / "two")
    with pytest.raises(ValueError, match="two.*" + message):
        nn.Serial([nn.Dense(width) for width in widths]).init_from_file(tmp_path / "two")


def test_bad_files_are_refused(tmp_path):
    path = tmp_path / "f"
    with pytest.raises(FileNotFoundError, match=str(path)):
        ab.load(path, X)
    ab.save(path, X)
    for content, message in [
        (path.read_bytes()[:-4], "truncated"),
        (b"", "truncated"),
        (pickle.dumps([1, 2, 3]), "not a safetensors file"),
        (safetensors.numpy.save({"value": np.ones(1)}), "abreast did not write"),
        (safetensors.numpy.save({}, {"abreast_format": "2"}), "Upgrade abreast"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"{path}.*{message}"):
            ab.load(path, X)


@pytest.mark.slow
@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "crash"])
def test_a_failed_save_leaves_the_old_file(tmp_path, handler):
    ab.save(tmp_path / "f", X)
    script = f"""
import resource, signal, numpy, abreast
signal.signal(signal.SIGXFSZ, signal.{handler})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
abreast.save("f", numpy.ones(100_000))
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode < 0 if handler == "SIG_DFL" else b"unchanged" in done.stderr
    assert_close(ab.load(tmp_path / "f", X), X)
