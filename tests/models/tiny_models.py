"""The folders that transformers and PEFT wrote for the tests, and their outputs."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from abreast.models import load_bert, load_llama
from tests.models.make_reference import IDS, MASK

TINY = Path(__file__).parent / "tiny"
OUTPUTS = {**np.load(TINY / "outputs.npz"), **np.load(TINY / "families.npz")}


@functools.cache
def tiny(name):
    return (load_bert if "bert" in name else load_llama)(TINY / name)


def check(model, name, tolerance=1e-4):
    """Outputs on padding mean nothing."""
    found = np.asarray(model((IDS, MASK)), np.float32)
    np.testing.assert_allclose(found[MASK > 0], OUTPUTS[name][MASK > 0], rtol=0, atol=tolerance)


def edited(name, folder, tensors=None, **settings):
    """A copy of a folder with other settings, and with what `tensors` makes of its tensors."""
    shutil.copytree(TINY / name, folder, dirs_exist_ok=True)
    (config,) = folder.glob("*config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    for file in folder.glob("*.safetensors") if tensors else ():
        save_file(tensors(load_file(file)), file)
    return folder
