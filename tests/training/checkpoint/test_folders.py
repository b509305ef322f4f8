"""What a checkpoint folder holds, and what it refuses."""

import datetime
import errno
import json
import shutil
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings

import abreast as ab
from tests.fuzz.documents import edits_of
from tests.helpers import assert_close
from tests.training.problems import DATA, fit, walk

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def tick(state, key):
    return state + 1, {"loss": state}


def count(folder, steps, callback=None, **options):
    """Counts from 0 and from 10, and gives the steps that this call took."""
    taken = []

    def note(epoch):
        taken.append(epoch.number)
        if callback:
            callback(epoch)

    starts = [np.float32(0), np.float32(10)]
    run = ab.iterate(
        tick, starts, steps=steps, checkpoint=folder, callback=note, progress=False, **options
    )
    assert list(run.members) == [steps, steps + 10]
    assert run.history["loss"].tolist() == [[i, i + 10] for i in range(steps)]
    return taken


def failing_at(number):
    def fail(epoch):
        if epoch.number == number:
            raise OSError("on purpose")

    return fail


def saves(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


@pytest.mark.slow
def test_each_small_change_is_refused_by_name(tmp_path):
    def error(member, batch, key):
        return ((member["activation"](batch[0] @ member["w"]) - batch[1]) ** 2).mean()

    def members(second):
        return [{"w": np.zeros(3, np.float32), "activation": f} for f in (jnp.tanh, second)]

    arguments = {"members": members(jax.nn.leaky_relu), "loss": error, "optimizer": optax.sgd}
    arguments |= {"data": DATA, "epochs": 1, "hyper": {"learning_rate": [0.1, 1e-5]}}
    arguments |= {"validation": DATA, "validation_loss": error, "checkpoint": tmp_path}
    fit(**arguments)
    for changes, message in [
        ({"hyper": {"learning_rate": [0.1, 3e-5]}}, r"`hyper`\['learning_rate'\]"),
        ({"members": members(jnp.sin)}, "`loss`"),
        ({"loss": lambda m, *rest: error(m, *rest) + (m["w"] ** 2).sum()}, "`loss`"),
        ({"validation_loss": lambda *args: 100 * error(*args)}, "`validation_loss`"),
        ({"data": (DATA[0], DATA[1].at[5].add(0.1))}, "`data`"),
    ]:
        with pytest.raises(ValueError, match=f"These differ: {message}"):
            fit(**{**arguments, **changes})


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_a_flipped_bit_falls_back_to_the_save_before(tmp_path):
    count(tmp_path / "good", 3)
    for name in ("cohort0.block0.member.value/0", "history.loss/0.0", "ledger.epoch/0"):
        folder = shutil.copytree(tmp_path / "good", tmp_path / name)
        flip_a_bit(folder / "save-3" / name)
        with pytest.warns(RuntimeWarning, match="save-3 is damaged.*save before, at step 2"):
            assert count(folder, 3) == [2]
        assert saves(folder) == ["save-2", "save-3"]
    assert count(folder, 3) == []

    for save in saves(folder):
        (folder / save / "history.loss" / "0.0").unlink()
    with pytest.raises(ValueError, match="No good save is left"):
        count(folder, 3)


def test_a_folder_in_use_is_refused_until_its_run_ends(tmp_path):
    def intrude(epoch):
        with pytest.raises(ValueError, match="another run is using"):
            count(tmp_path, 3)
        failing_at(1)(epoch)

    with pytest.raises(OSError, match="on purpose"):
        count(tmp_path, 3, intrude)
    assert count(tmp_path, 3) == [1, 2]


def test_odd_names_stray_files_and_an_empty_manifest(tmp_path):
    folder = tmp_path / "widths=[64, 64]" / "run"
    folder.mkdir(parents=True)
    (folder / ".DS_Store").touch()
    assert (count(folder, 1), count(str(folder), 2)) == ([0], [1])
    for content in ("", "[]", '{"format": "2", "run": {}}', '{"format": 2, "run": null}'):
        (folder / "abreast_run.json").write_text(content)
        with pytest.raises(ValueError, match=r"abreast_run\.json is damaged"):
            count(folder, 2)
    (folder / "abreast_run.json").write_text('{"format": 3}')
    with pytest.raises(ValueError, match=r"format 3\. Upgrade"):
        count(folder, 2)


def test_any_edit_of_the_manifest_resumes_or_is_refused_by_name(tmp_path):
    folder, path = tmp_path / "run", tmp_path / "run" / "abreast_run.json"
    count(folder, 1)
    manifest = json.loads(path.read_text())

    @settings(max_examples=40)
    @given(edits_of(manifest))
    def check(text):
        path.write_text(text)
        try:
            with warnings.catch_warnings(action="ignore"):
                assert count(folder, 1) == []
        except ValueError as error:
            assert str(folder) in str(error)

    check()


def test_a_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        count("example://bucket/run", 1)
    with pytest.raises(ValueError, match="is a URL"):
        ab.save("example://bucket/member", {"w": np.zeros(1)})
    assert not list(tmp_path.iterdir())


def test_sigterm_saves_and_then_reaches_the_callers_handler(tmp_path):
    def handler(number, frame):
        handled.append(saves(tmp_path))

    def terminate(epoch):
        if epoch.number == 1:
            signal.raise_signal(signal.SIGTERM)

    handled, previous = [], signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SystemExit, match="143"):
            count(tmp_path, 4, terminate, checkpoint_every=100)
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert handled == [["save-1"]]
    assert count(tmp_path, 3) == [2]


@pytest.mark.parametrize(("every", "saved"), [(3, 3), (datetime.timedelta(hours=1), 0)])
def test_checkpoint_every_skips_epochs_but_not_the_last(tmp_path, every, saved):
    with pytest.raises(OSError, match="on purpose"):
        count(tmp_path, 7, failing_at(5), checkpoint_every=every)
    assert count(tmp_path, 7, checkpoint_every=every) == list(range(saved, 7))
    assert count(tmp_path, 7) == []


def test_replaced_and_stopped_members_stay_so(tmp_path):
    def meddle(epoch):
        if epoch.number == 1:
            epoch.replace(0, {"w": jnp.zeros(()), "goal": jnp.array(7)}, hyper={"step": 3.0})
            epoch.stop(1)

    for epochs in (2, 3, 5):
        arguments = {"callback": meddle, "checkpoint": tmp_path, "checkpoint_every": 9}
        run = walk([1, 9, 2], epochs=epochs, patience=2, **arguments)
    expected = [{"w": 6, "goal": 7}, {"w": 2, "goal": 9}, {"w": 2, "goal": 2}]
    assert_close(list(run.members), expected)
    assert run.hyper["step"].tolist() == [3, 1, 1]
    assert (run.stopped, run.scores.tolist()) == ([1, 2], [1, 7, 0])


def test_bfloat16_keys_and_empty_arrays_come_back(tmp_path):
    def step(state, key):
        kept, used = jax.random.split(state["key"])
        x = state["x"] + jax.random.bernoulli(used, shape=(9,))
        return {"x": x, "key": kept, "none": state["none"] + 1}, {}

    first = {"x": jnp.zeros(9, jnp.bfloat16), "key": jax.random.key(1), "none": jnp.zeros((0, 2))}
    for steps in (1, 2):
        run = ab.iterate(step, [first], steps=steps, checkpoint=tmp_path, progress=False)
    step = jax.jit(step)
    assert_close(run.members[0], step(step(first, None)[0], None)[0], tolerance=0)
    assert run.members[0]["x"].dtype == jnp.bfloat16


def test_the_arrays_that_a_run_keeps_come_back(tmp_path):
    kept = {
        "fold 0/a.__lock": np.arange(6).reshape(2, 3).T.astype(jnp.bfloat16),
        "Fold 0/a": np.array(2**40),
        "": np.zeros((0, 2), bool),
    }
    found = {}
    count(tmp_path, 1, lambda epoch: epoch._trainer.history.kept.update(kept))
    count(tmp_path, 2, lambda epoch: found.update(epoch._trainer.history.kept))
    assert list(found) == list(kept)
    for name, array in kept.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
        assert found[name].flags.writeable


@pytest.mark.parametrize("name", ["runs\\first", "run.__lock"])
def test_a_path_that_orbax_would_misread_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="Orbax cannot save"):
        count(tmp_path / name, 1)
    assert not list(tmp_path.iterdir())


def test_any_name_may_be_saved(tmp_path):
    def step(state, key, **hyper):
        return {"__lock": state["__lock"] + hyper["__lock"]}, {"a.__lock": state["__lock"]}

    given = {"hyper": {"__lock": [2.0]}, "checkpoint": tmp_path / "a #b?%20|@", "progress": False}
    for steps in (1, 3):
        run = ab.iterate(step, [{"__lock": np.float32(1)}], steps=steps, **given)
    assert run.history["a.__lock"].tolist() == [[1], [3], [5]]


def test_with_no_locks_the_latest_run_takes_the_folder(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    count(tmp_path, 1)
    (tmp_path / ".abreast_run.lock").write_text("1\nanother-node\n")  # as a kill leaves it
    assert count(tmp_path, 2) == [1]
    with pytest.raises(ValueError, match="a later run has taken over"):
        count(tmp_path, 3, lambda _: count(tmp_path, 4))
    assert count(tmp_path, 5) == [4]


@pytest.mark.slow
def test_runs_in_threads_save_side_by_side(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: count(tmp_path / name, 10), "abcd"))
    assert count(tmp_path / "c", 11) == [10]


def counted(folder, steps, taken):
    def note(epoch):
        taken.append(epoch.number)

    starts = [np.float32(0), np.float32(10)]
    return ab.iterate(tick, starts, steps=steps, checkpoint=folder, callback=note, progress=False)


@pytest.mark.slow
def test_resume_goes_on_saving_and_its_script_can_be_run_again(tmp_path):
    for expected in ([0, 1, 2, 3, 4], []):
        first = counted(tmp_path, 2, taken := [])
        run = first.resume(3)
        assert (list(first.members), list(run.members), taken) == ([2, 12], [5, 15], expected)
    assert list(first.resume(1).members) == [3, 13]
    assert count(tmp_path, 3) == [2]
    assert count(tmp_path, 6) == [5]


@pytest.mark.slow
def test_resuming_some_members_is_saved_apart(tmp_path):
    for expected in ([0, 1, 2, 3], []):
        run = counted(tmp_path, 1, taken := []).resume(2, only=1).resume(1)
        assert (list(run.members), run.lengths.tolist(), taken) == ([2, 14], [2, 4], expected)
    assert count(tmp_path, 4) == [1, 2, 3]


def test_resume_makes_a_removed_folder_again(tmp_path):
    run = counted(tmp_path / "run", 1, [])
    shutil.rmtree(tmp_path / "run")
    run.resume(1)
    assert count(tmp_path / "run", 3) == [2]
