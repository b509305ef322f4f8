import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from abreast.models import load_bert

pytestmark = pytest.mark.slow  # they download the model
NAME = "sentence-transformers/all-MiniLM-L6-v2"
REFERENCE = np.load(Path(__file__).parent / "minilm_reference.npz")


def check(model):
    hidden = model((REFERENCE["ids"], REFERENCE["mask"]))
    np.testing.assert_allclose(hidden, REFERENCE["hidden"], rtol=0, atol=1e-4)


@pytest.fixture
def folder(tmp_path):
    """Writes the checkpoint to a folder, with other tensor names or settings."""

    def write(rename=lambda name: name, **settings):
        config = json.loads(Path(hf_hub_download(NAME, "config.json")).read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | settings))
        tensors = load_file(hf_hub_download(NAME, "model.safetensors"))
        save_file({rename(name): x for name, x in tensors.items()}, tmp_path / "model.safetensors")
        return tmp_path

    return write


@pytest.mark.parametrize("memory", [None, "2MiB"])
def test_equals_the_transformers_library(memory):
    check(load_bert(NAME, memory))


def test_a_folder_with_a_prefix_and_old_names(folder):
    def old(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    check(load_bert(folder(old)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "electra"}, "model_type='electra'"),
        ({"num_hidden_layers": 7}, r"num_hidden_layers=7, but .* from 1 to 6"),
        ({"num_hidden_layers": 10**8}, "num_hidden_layers=100000000"),
        ({"hidden_size": 10**9}, "hidden_size=1000000000"),
        ({"intermediate_size": 9}, r"shape \(384, 1536\).*calls for \(384, 9\)"),
    ],
)
def test_another_model_is_refused(folder, settings, message):
    with pytest.raises(ValueError, match=message):
        load_bert(folder(**settings))


def test_layers_that_the_config_leaves_out_are_a_warning(folder):
    with pytest.warns(UserWarning, match="has 6 layers.*last 5 are left out"):
        load_bert(folder(num_hidden_layers=1))


def test_a_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds config\.json"):
        load_bert(tmp_path / "nothing")
