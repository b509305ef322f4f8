"""Text from SmolLM2 with adapters: `python -m benchmarks.adapters.generation_contenders WHO`.

Each contender is a process, so that its peak memory is its own. It answers each line of its input,
a job in JSON. Both get the same float32 adapters of the queries and values, and never stop early.
"""

import json
import sys
import time

import numpy as np

from benchmarks.adapters.adapter_contenders import NAME, answer

RANKS, PROMPTS, NEW_TOKENS, LONGEST = [2, 4, 6, 8, 10, 12, 14, 16], 16, 64, 24
DEPTH, WIDTH, OUTPUTS = 30, 576, {"query": 576, "value": 192}


def batch(rows):
    """Prompts of 12 to 24 tokens that are padded on the left, and the adapter of each."""
    draw = np.random.default_rng(0)
    ids = draw.integers(100, 20_000, (PROMPTS, LONGEST))
    mask = (np.arange(LONGEST) >= draw.integers(0, 13, (PROMPTS, 1))).astype(int)
    chosen = np.arange(rows) % PROMPTS
    return ids[chosen], mask[chosen], np.arange(rows) * len(RANKS) // rows


def factors(rank, name):
    shapes = (DEPTH, WIDTH, rank), (DEPTH, rank, OUTPUTS[name])
    return [np.float32(np.random.default_rng(rank).normal(0, 0.02, shape)) for shape in shapes]


def abreast():
    import jax

    import abreast as ab
    from abreast import nn

    def adapted(rank):
        model = nn.add_lora(base, rank, lambda path: path.endswith(tuple(OUTPUTS)))
        weights = {
            f"decoder/block/attention/heads/{name}/lora_{letter}": factor
            for name in OUTPUTS
            for letter, factor in zip("ab", factors(rank, name), strict=True)
        }
        return model.replace(weights=model.weights | weights)

    def note(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            compiled.append(time.perf_counter())

    def run(rows, new=NEW_TOKENS):
        ids, mask, index = batch(rows)
        compiled[:] = [time.perf_counter()]
        found = ab.models.generate(adapters, ids, mask, max_new_tokens=new, index=index, stop=())
        return found.ids.tolist(), compiled[-1] - compiled[0]

    base, compiled = ab.models.load_llama(NAME), []
    adapters = ab.Members(map(adapted, RANKS), shared=lambda path: "lora_" not in path)
    jax.monitoring.register_event_duration_secs_listener(note)
    return run


def peft():
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    def config(rank):
        return LoraConfig(r=rank, lora_alpha=rank, target_modules=["q_proj", "v_proj"])

    def continued(ids, mask, new, **options):
        given = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}
        greedy = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return model.generate(**given, max_new_tokens=new, **greedy, **options)[
            :, LONGEST:
        ].tolist()

    @torch.inference_mode()
    def run(rows, new=NEW_TOKENS, in_turn=False):
        ids, mask, index = batch(rows)
        if not in_turn:
            return continued(ids, mask, new, adapter_names=[names[i] for i in index]), 0
        tokens = []
        for i, name in enumerate(names):
            model.set_adapter(name, inference_mode=True)
            tokens += continued(ids[index == i], mask[index == i], new)
        return tokens, 0

    names = [f"rank{rank}" for rank in RANKS]
    base = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = get_peft_model(base, config(RANKS[0]), names[0])
    for name, rank in zip(names, RANKS, strict=True):
        if name not in model.peft_config:
            model.add_adapter(name, config(rank))
        for ours, theirs in ("query", "q_proj"), ("value", "v_proj"):
            for block, a, b in zip(base.model.layers, *factors(rank, ours), strict=True):
                layer = getattr(block.self_attn, theirs)
                layer.lora_A[name].weight.data = torch.tensor(a.T.copy())
                layer.lora_B[name].weight.data = torch.tensor(b.T.copy())
    model.eval()
    return run


if __name__ == "__main__":
    run = globals()[sys.argv[1]]()
    for line in sys.stdin:
        started = time.perf_counter()
        tokens, compiling = run(**json.loads(line))
        answer(seconds=time.perf_counter() - started, compiling=compiling, tokens=tokens)
