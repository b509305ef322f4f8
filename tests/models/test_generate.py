"""`generate` against transformers' tokens, and against a loop that reruns the whole text."""

import functools
import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import abreast as ab
from abreast import nn
from abreast.models import _generate, generate, load_llama
from abreast.models._sampling import checked_sampling, filtered
from tests.helpers import assert_close, few_examples
from tests.models.make_families import DECODERS, FILTERS, INDEX, LOGITS, NEW_TOKENS, smollm_adapters
from tests.models.make_reference import IDS, MASK, SMOLLM, with_random_adapters
from tests.models.tiny_models import OUTPUTS, edited, tiny

slow = pytest.mark.slow
WHOLE = jax.jit(lambda model, ids: model((ids[None], None))[0])


@pytest.mark.extended
def test_smollm_with_mixed_adapters_gives_the_tokens_of_transformers_with_peft():
    ids, mask, expected = (OUTPUTS[f"smollm_{name}"] for name in ("ids", "mask", "tokens"))
    adapters = smollm_adapters(load_llama(SMOLLM))
    found = generate(adapters, ids, mask, max_new_tokens=NEW_TOKENS, index=INDEX)
    np.testing.assert_array_equal(found.ids, expected)


@slow
@pytest.mark.parametrize("name", DECODERS)
def test_each_family_gives_the_tokens_of_transformers_with_padding_at_either_end(name):
    found = generate(with_random_adapters(tiny(name), 0.2), IDS, MASK, max_new_tokens=NEW_TOKENS)
    expected = OUTPUTS[f"{name}_tokens"]
    np.testing.assert_array_equal(found.ids, expected)
    np.testing.assert_array_equal(found.mask, (expected == 7).cumsum(1) - (expected == 7) == 0)


@functools.cache
def adapters():
    base = tiny("llama3")
    other = nn.add_lora(base, 5, lambda path: path.endswith(("key", "head")), alpha=9)
    other = other.replace(weights={p: w + 0.3 * ("lora_b" in p) for p, w in other.weights.items()})
    models = [base, with_random_adapters(base, 0.3), other]
    return models, ab.Members(models, shared=lambda path: "lora_" not in path)


def in_a_loop(model, prompt, count, stop, choose=lambda step, logits: logits.argmax()):
    tokens = list(prompt)
    for step in range(count):
        logits = WHOLE(model, np.pad(tokens, (0, 24 - len(tokens))))[len(tokens) - 1]
        tokens.append(int(choose(step, logits)))
        if tokens[-1] in stop:
            break
    return tokens[len(prompt) :]


@slow
@few_examples
@given(st.integers(0, 999), st.sampled_from([[2, 0, 1, 0], [1, 2, 2, 1], [2, 0, 2, 0]]))
def test_mixed_rows_equal_a_loop_over_each_prompt_alone(seed, index):
    draw, (models, members) = np.random.default_rng(seed), adapters()
    ids, mask = draw.integers(0, 40, (4, 14)), draw.random((4, 14)) < draw.random((4, 1))
    mask[:, draw.integers(14)], stop = True, draw.integers(0, 40, 6).tolist()
    found = generate(
        members, np.where(mask, ids, -100), mask, max_new_tokens=6, index=index, stop=stop
    )
    for row, chosen in enumerate(index):
        expected = in_a_loop(models[chosen], ids[row, mask[row]], 6, stop)
        assert found.ids[row][found.mask[row]].tolist() == expected


@slow
def test_a_row_draws_by_its_own_key_and_long_prompts_go_in_chunks(monkeypatch):
    monkeypatch.setattr(_generate, "_TOKENS_AT_ONCE", 16)
    model, key = tiny("llama3"), jax.random.key(3)
    found = generate(model, IDS, MASK, max_new_tokens=5, stop=(), temperature=2.0, key=key)
    for row, tokens in enumerate(found.ids.tolist()):

        def draw(step, logits, own=jax.random.fold_in(key, row)):
            return jax.random.categorical(jax.random.fold_in(own, step), logits / 2)

        assert tokens == in_a_loop(model, IDS[row, MASK[row] > 0], 5, (), draw)
    with jax.no_tracing():  # for other lengths in the bucket, another temperature and another key
        generate(model, IDS[:, :3], max_new_tokens=5, stop=(), temperature=0.5, key=key)


@slow
def test_the_loop_ends_when_all_rows_have_stopped(monkeypatch):
    steps, choose = [], _generate.next_token

    def counted(logits, *rest):
        jax.debug.callback(lambda: steps.append(1))
        return choose(logits, *rest)

    monkeypatch.setattr(_generate, "next_token", counted)
    found = generate(tiny("tied"), IDS, max_new_tokens=47, stop=range(40))
    assert found.mask.sum(1).tolist() == [1, 1, 1] and len(steps) == 1


@slow
def test_a_row_heeds_no_other_rows_key_or_nan():
    base, good, _ = adapters()[0]
    bad = good.replace(
        weights={p: w * np.nan if "lora_b" in p else w for p, w in good.weights.items()}
    )
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    options = {"max_new_tokens": 4, "stop": (), "temperature": 3.0}
    first, second = (
        generate([base, good, bad], IDS, index=index, key=keys[np.array(order)], **options)
        for index, order in (([0, 1, 2], [0, 1, 2]), ([2, 1, 0], [2, 1, 0]))
    )
    assert first.ids[1].tolist() == second.ids[1].tolist()
    assert first.mask.sum(1).tolist() == [4, 4, 0]


@pytest.mark.parametrize("number", range(len(FILTERS)))
def test_the_filters_equal_those_of_transformers(number):
    sampling = checked_sampling(*FILTERS[number], has_key=True)
    chances = jax.nn.softmax(jax.vmap(filtered, (0, None))(LOGITS, sampling))
    np.testing.assert_array_equal(chances > 0, OUTPUTS[f"filter_{number}"] > 0)
    assert_close(chances, OUTPUTS[f"filter_{number}"])


def test_the_ids_that_end_a_chat_are_read_too(tmp_path):
    (edited("qwen3", tmp_path) / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [3, 7]})
    )
    assert (load_llama(tmp_path).layer.stop, tiny("qwen3").layer.stop) == ((3, 7), (7,))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 53}, "Row 0 has 12 tokens .* context holds only 64"),
        ({"temperature": 1.0}, "needs a `key`"),
        ({"top_p": 0.9, "key": 0}, "a `temperature` of 0 is greedy"),
        ({"temperature": 1.0, "key": 0, "top_p": 0}, "`top_p` must be above 0"),
        ({"index": [0, 1, 3]}, r"index\[2\] is 3, but there are 3 adapters"),
        ({"index": None}, "`index` must say which"),
        ({"ids": np.maximum(IDS, 40)}, "`ids` has 40"),
        ({"ids": [[1, 2], [3]]}, "Pad them"),
        ({"mask": 0 * MASK}, "Row 0 of `mask` has no token"),
        ({"mask": IDS}, "`mask` must be 0 on padding"),
        ({"stop": "\n"}, "`stop` must be token ids"),
    ],
)
def test_bad_arguments_are_named(options, message):
    usual = {"ids": IDS, "max_new_tokens": 2, "index": [0, 1, 2]}
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        generate(adapters()[1], **usual | options)


def test_only_a_decoder_generates():
    with pytest.raises(TypeError, match="from load_llama"):
        generate(tiny("bert"), IDS, max_new_tokens=1)
