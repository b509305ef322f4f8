"""LoRA on SmolLM2: `python -m benchmarks.adapters.adapter_contenders WHO SETTING RANK...`.

Each contender is a process, so that its peak memory is its own. It answers each line of its input
with one epoch of all its adapters, so that contenders can take turns. All train float32 adapters of
the queries and values with AdamW, each on its own random tokens. The setting is in JSON: a budget
for abreast, and a count of threads for PEFT.
"""

import json
import resource
import sys
import time

import numpy as np

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, SEQUENCES, TOKENS, RATE = 3, 2, 64, 1e-3


def examples(adapters):
    return np.random.default_rng(0).integers(0, 49152, (adapters, STEPS * SEQUENCES, TOKENS))


def answer(**figures):
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"peak": peak, **figures}), flush=True)


def serve(epoch, **figures):
    answer(**figures)
    for _ in sys.stdin:
        started = time.perf_counter()
        loss = epoch()
        answer(seconds=time.perf_counter() - started, loss=float(loss))


def abreast(ranks, memory, epochs=1):
    import jax
    import optax

    import abreast as ab
    from abreast import nn

    def is_adapted(path):
        return path.endswith(("query", "value"))

    def loss(model, ids, key):
        return ab.models.next_token_loss(model, ids, np.ones(ids.shape, bool))

    def note_compile(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            compiles.append((seconds, time.perf_counter() - started))

    def epoch():
        nonlocal run
        run = run.resume(1)
        return run.history["loss"][-1].mean()

    base, ids = ab.models.load_llama(NAME), examples(len(ranks)).reshape(-1, TOKENS)
    adapters = [nn.add_lora(base, rank, is_adapted, alpha=2 * rank) for rank in ranks]
    compiles, started = [], time.perf_counter()
    jax.monitoring.register_event_duration_secs_listener(note_compile)
    run = ab.fit(
        ab.Members(adapters, shared=lambda path: "lora_" not in path),
        loss,
        optax.adamw,
        ids,
        epochs=epochs,
        batch_size=SEQUENCES,
        rows=np.arange(len(ids)).reshape(len(ranks), -1),
        hyper={"learning_rate": [RATE] * len(ranks)},
        memory=memory,
        progress=False,
    )
    # From the call of `fit`, through all tracing, until its longest compile ends.
    serve(epoch, compiling=max(compiles)[1], programs=run.plan and run.plan.programs)


def compile_only(ranks, memory):
    abreast(ranks, memory, epochs=0)


def peft(ranks, threads):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    def config(rank):
        return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["q_proj", "v_proj"])

    def optimizer(name):
        own = [weight for path, weight in model.named_parameters() if f".{name}." in path]
        return torch.optim.AdamW(own, RATE, fused=True)

    def epoch():
        losses = []
        for name, batches in zip(names, ids, strict=True):
            model.set_adapter(name)
            for batch in batches.split(SEQUENCES):
                loss = model(batch, labels=batch, use_cache=False).loss
                loss.backward()
                optimizers[name].step()
                optimizers[name].zero_grad()
                losses.append(loss.item())
        return np.mean(losses)

    torch.set_num_threads(threads)
    names, ids = [f"adapter{i}" for i in range(len(ranks))], torch.tensor(examples(len(ranks)))
    base = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = get_peft_model(base, config(ranks[0]), names[0])
    for name, rank in zip(names[1:], ranks[1:], strict=True):
        model.add_adapter(name, config(rank))
    optimizers = {name: optimizer(name) for name in names}
    serve(epoch)


if __name__ == "__main__":
    who, setting, *ranks = sys.argv[1:]
    globals()[who](list(map(int, ranks)), json.loads(setting))
