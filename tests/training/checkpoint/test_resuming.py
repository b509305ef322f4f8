import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
import psutil
import pytest

from tests.helpers import assert_close, devices
from tests.training.problems import BATCHES, DATA, fit, loss, network, noisy_loss

ROOT = Path(__file__).parents[3]


def sweep(**changes):
    arguments = {
        "members": [network(i, width) for i, width in enumerate([4, 2, 4, 4])],
        "loss": noisy_loss,
        "optimizer": optax.adam,
        "data": DATA,
        "epochs": 6,
        "hyper": {"learning_rate": [0.01, 0.1, 3.0, 0.03]},
        "validation": DATA,
        "patience": 2,
    }
    return fit(**{**arguments, **changes})


def assert_same_run(run, expected):
    assert_close((run.members, run.history), (expected.members, expected.history), 1e-4)
    assert run.stopped == expected.stopped


@pytest.mark.slow
def test_a_run_resumes_on_other_devices(tmp_path):
    sweep(epochs=4, batch_size=10, checkpoint=tmp_path)
    mesh, seen = jax.sharding.Mesh(devices(2), "members"), []
    run = sweep(
        batch_size=10, checkpoint=tmp_path, mesh=mesh, callback=lambda e: seen.append(e.number)
    )
    assert_same_run(run, sweep(batch_size=10))
    assert seen == [4, 5]
    assert_same_run(sweep(batch_size=10, checkpoint=tmp_path), run)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_each_format_resumes_and_then_resumes_again_in_the_latest(name, tmp_path):
    """Each folder is `sweep(epochs=3, checkpoint=...)` as first written in that format."""
    folder, seen = shutil.copytree(Path(__file__).parent / name, tmp_path / "run"), []
    for epochs in (4, 6):
        run = sweep(epochs=epochs, checkpoint=folder, callback=lambda e: seen.append(e.number))
        assert_same_run(run, sweep(epochs=epochs))
        assert json.loads((folder / "abreast_run.json").read_text())["format"] == 2
        assert not (folder / "3").exists()
    assert seen == [3, 4, 5]


@pytest.mark.extended
def test_ctrl_c_saves_in_the_middle_of_an_epoch(tmp_path):
    # With conftest's compiler settings, since the member with a rate of 3 amplifies rounding.
    module = "tests.training.checkpoint.test_resuming"
    script = f"import conftest, {module} as t; t.interrupted(r'{tmp_path}')"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True)
    assert b"KeyboardInterrupt: Saved to" in done.stderr
    settings = {"data": BATCHES * 4, "epochs": 2}
    assert_same_run(sweep(checkpoint=tmp_path, **settings), sweep(**settings))


def interrupted(folder):
    def batches():
        for i, batch in enumerate(BATCHES * 4):
            if i == 7:
                os.kill(os.getpid(), signal.SIGINT)
            yield batch

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sweep(data=batches(), epochs=1, checkpoint=folder)


@pytest.mark.slow
def test_another_run_is_refused_and_the_folder_is_untouched(tmp_path):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    sweep(epochs=2, checkpoint=tmp_path)
    before = contents()
    for changes, message in [
        ({"batch_size": 5, "rng": 1}, r"`rng`; `batch_size`"),
        ({"optimizer": lambda learning_rate: optax.adam(2 * learning_rate)}, "differ: `optimizer`"),
        ({"loss": loss}, "differ: `loss`"),
        ({"members": [network(i + 1, w) for i, w in enumerate([4, 2, 4, 4])]}, "initial weights"),
        ({"epochs": 1}, "has done 2 epochs"),
    ]:
        with pytest.raises(ValueError, match=message):
            sweep(checkpoint=tmp_path, **changes)
    with pytest.raises(ValueError, match="holds other files"):
        sweep(checkpoint=tmp_path / "save-2")
    assert contents() == before


@pytest.mark.slow
def test_small_changes_of_regularization_are_noticed(tmp_path):
    def run(decay=1e-4, penalty=0.0):
        def penalized(member, *rest):
            return loss(member, *rest) + penalty * (member["w"] ** 2).sum()

        optimizer = optax.adamw(1e-3, weight_decay=decay)
        fit([network(0)], penalized, optimizer, DATA, epochs=1, checkpoint=tmp_path)

    run()
    with pytest.raises(ValueError, match=r"differ: .*weight decay"):
        run(decay=2e-4)
    with pytest.raises(ValueError, match="differ: `loss`"):
        run(penalty=1e-3)
    with pytest.raises(ValueError, match="numbers or branches in `loss`"):
        run(penalty=1e-9)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        run()


def start_example(*arguments):
    command = [sys.executable, "examples/multi_host.py", "--epochs", "30", *map(str, arguments)]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)


def final_losses(process):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0
    return np.array(json.loads(output.rpartition("final losses")[2].splitlines()[0]))


def wait_for_epochs(process, count):
    lines = (line for line in process.stdout if line.startswith("epoch"))
    return [int(next(lines).split()[1].rstrip(":")) for _ in range(count)]


@pytest.fixture(scope="module")
def unbroken():
    return final_losses(start_example("--processes", 1))


@pytest.mark.extended
def test_kills_at_random_moments_change_nothing(tmp_path, unbroken):
    generator, arguments = np.random.default_rng(0), ("--processes", 1, "--checkpoint", tmp_path)
    for _ in range(3):
        with start_example(*arguments) as process:
            epochs = wait_for_epochs(process, 4)
            time.sleep(generator.uniform(0, 0.05))  # the epochs are short, so a write is under way
            process.kill()
    assert epochs[0] > 0
    assert_close(final_losses(start_example(*arguments)), unbroken, 1e-6)


@pytest.mark.extended
def test_two_processes_equal_one_even_if_one_dies(tmp_path, unbroken):
    with start_example("--checkpoint", tmp_path) as launcher:
        wait_for_epochs(launcher, 4)
        os.kill(max(child.pid for child in psutil.Process(launcher.pid).children()), signal.SIGKILL)
        assert launcher.wait(timeout=120) != 0
    resumed = start_example("--checkpoint", tmp_path)
    assert_close(final_losses(resumed), unbroken, 1e-4)
