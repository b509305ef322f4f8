"""Which files and tensors the loaders read, and rows that hold several documents."""

import shutil

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from abreast.models import load_bert, load_llama, load_peft, next_token_loss
from tests.helpers import assert_close
from tests.models.make_reference import IDS, MASK
from tests.models.tiny_models import TINY, check, edited, tiny

PACKED = np.array([[1] * 4 + [2] * 4 + [3] * 4, [0] * 2 + [1] * 4 + [2] * 4 + [0] * 2])


def load(name, folder, **options):
    return (load_bert if name == "bert" else load_llama)(folder, **options)


def with_tensor(name):
    return lambda tensors: tensors | {name: np.ones(4, np.float32)}


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("tied", "model.layers.0.self_attn.q_norm.weight"),
        ("tied", "lm_head.bias"),
        ("bert", "encoder.layer.0.attention.self.distance_embedding.weight"),
        ("bert", "bert.embeddings.task_type_embeddings.weight"),
    ],
)
def test_a_tensor_with_no_place_is_refused(tmp_path, name, tensor):
    with pytest.raises(ValueError, match=f"such as {tensor}"):
        load(name, edited(name, tmp_path, with_tensor(tensor)))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("tied", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("tied", "v_head.summary.weight"),
        ("bert", "embeddings.position_ids"),
        ("bert", "bert.pooler.dense.bias"),
        ("bert", "cls.predictions.transform.LayerNorm.weight"),
    ],
)
def test_a_tensor_that_changes_no_output_is_left_out(tmp_path, name, tensor):
    assert_close(load(name, edited(name, tmp_path, with_tensor(tensor))), tiny(name), 0)


@pytest.mark.parametrize("name", ["tied", "bert"])
def test_a_config_with_fewer_layers_takes_the_first(tmp_path, name):
    with pytest.warns(UserWarning, match="last 1 are left out"):
        model = load(name, edited(name, tmp_path, num_hidden_layers=2))
    whole = tiny(name).weights
    assert_close(model.weights, {p: w[:2] if "/block/" in p else w for p, w in whole.items()}, 0)


@pytest.mark.parametrize(
    "settings",
    [{"architectures": ["LLaMAForCausalLM"]}, {"architectures": []}, {"hidden_act": "swish"}],
    ids=str,
)
def test_other_spellings_of_a_llama(tmp_path, settings):
    assert_close(load_llama(edited("tied", tmp_path, **settings)), tiny("tied"), 0)


@pytest.mark.parametrize(
    "settings", [{"is_causal": True}, {"quantization_config": {"bits": 4}}], ids=str
)
def test_a_bert_that_computes_otherwise_is_refused(tmp_path, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        load_bert(edited("bert", tmp_path, **settings))
    assert_close(load_bert(edited("bert", tmp_path, is_causal=False)), tiny("bert"), 0)


@pytest.mark.parametrize("name", ["tied", "llama3", "bert"])
def test_a_config_names_its_weights(tmp_path, name):
    ending = ".safetensors.index.json" if name == "llama3" else ".safetensors"
    edited(name, tmp_path, transformers_weights=f"tuned{ending}")
    (tmp_path / f"model{ending}").rename(tmp_path / f"tuned{ending}")
    (tmp_path / "model.safetensors").write_text("other weights")
    assert_close(load(name, tmp_path), tiny(name), 0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "adapter"), [("tied", "plain"), ("bert", "encoder")])
def test_an_adapter_beside_the_model_is_added_once(tmp_path, name, adapter):
    shutil.copytree(TINY / adapter, edited(name, tmp_path), dirs_exist_ok=True)
    model = load(name, tmp_path)
    check(model, adapter)
    assert_close(load_peft(model, tmp_path), model, 0)
    assert_close(load(name, tmp_path, adapter=False), tiny(name), 0)
    with pytest.raises(ValueError, match="adapter=False"):
        load_peft(jax.tree.map(np.negative, model), tmp_path)


class Hub:
    """A repository in the layout of the hub's cache, whose main branch moves at each download."""

    def __init__(self, snapshots, monkeypatch):
        self.snapshots, self.branches = snapshots, {None: "first", "v1": "first"}
        monkeypatch.setattr("huggingface_hub.hf_hub_download", self.download)

    def download(self, repository, name, *, revision):
        file = self.snapshots / self.branches.get(revision, revision) / name
        self.branches[None] = "second"
        if not file.exists():
            raise LookupError(name)
        return str(file)


@pytest.mark.parametrize("name", ["llama3", "bert", "plain"])
def test_all_files_come_from_one_commit(tmp_path, monkeypatch, name):
    def read(where, **options):
        if name == "plain":
            return load_peft(tiny("tied"), where, **options)
        return load(name, where, **options)

    first = read(edited(name, tmp_path / "first"))
    second = read(edited(name, tmp_path / "second", lambda t: {n: -x for n, x in t.items()}))
    Hub(tmp_path, monkeypatch)
    assert_close(read("some/model"), first, 0)
    assert_close(read("some/model"), second, 0)
    assert_close(read("some/model", revision="v1"), first, 0)
    with pytest.raises(ValueError, match="`revision` is for a Hugging Face name"):
        read(tmp_path / "first", revision="v1")


def test_a_repository_with_a_model_and_an_adapter_needs_a_choice(tmp_path, monkeypatch):
    shutil.copytree(TINY / "plain", edited("tied", tmp_path / "first"), dirs_exist_ok=True)
    Hub(tmp_path, monkeypatch)
    with pytest.raises(ValueError, match="adapter=True"):
        load_llama("some/model", revision="v1")
    assert_close(load_llama("some/model", revision="v1", adapter=False), tiny("tied"), 0)
    added = load_llama("some/model", revision="v1", adapter=True)
    assert_close(added, load_peft(tiny("tied"), TINY / "plain"), 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3", "bert"])
def test_packed_documents_give_what_they_give_alone(name):
    model, ids = tiny(name), IDS[:2]
    documents = ids[PACKED > 0].reshape(5, 4)
    alone = model((documents, np.ones((5, 4), bool)))
    assert_close(model((ids, PACKED))[PACKED > 0], alone.reshape(20, -1), 1e-4)
    assert_close(model((IDS, MASK)), model((IDS, MASK > 0)))
    if name != "bert":
        chances = np.take_along_axis(log_softmax(alone, -1)[:, :-1], documents[:, 1:, None], -1)
        for mask in PACKED, PACKED.astype(np.float32):
            assert_close(next_token_loss(model, ids, mask), -chances.mean(), 1e-4)
