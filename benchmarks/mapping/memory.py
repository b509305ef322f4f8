"""Attention under a budget: value and gradient."""

import resource
from pathlib import Path

import jax
import jax.numpy as jnp

import abreast as ab
from benchmarks.networks import random_arrays
from benchmarks.timing import MIB, check, compiled, in_subprocess, race, scratch, show

HEADS, TOKENS, WIDTH = 12, 1024, 768


def head(x, weights):
    q, k, v = (x @ w for w in weights[:3])
    return jax.nn.softmax(q @ k.T / 8) @ v @ weights[3]


def attention_inputs(examples):
    x = random_arrays((examples, TOKENS, WIDTH))
    return x, random_arrays([(WIDTH, 64)] * 3 + [(64, WIDTH)], HEADS), x + 1


def with_gradient(attend):
    """The cotangent is an argument and the output a result, so that neither counts as scratch."""

    def run(x, weights, cotangent):
        y, pull_back = jax.vjp(attend, x, weights)
        return y, pull_back(cotangent)

    return run


def budgeted(memory):
    flags = (True, False), (False, True), True, False
    return with_gradient(ab.chunked_multihead_map(head, *flags, memory=memory))


def unchunked(x, weights):
    return jax.vmap(lambda x: jax.vmap(head, (None, 0))(x, weights).sum(0))(x)


def attention():
    few, many = attention_inputs(4), attention_inputs(40)
    forms = {
        "vmap": (with_gradient(unchunked), *few),
        "64MiB": (budgeted("64MiB"), *few),
        "64MiB, 40 examples": (budgeted("64MiB"), *many),
    }
    times = race({name: compiled(*form)[0] for name, form in forms.items()}, rounds=5, patience=25)
    sizes = {name: scratch(*form) for name, form in forms.items()}
    show("Attention, 4 examples, 12 heads, 1,024 tokens", times)
    show("  scratch", sizes, "MiB")
    check("scratch / budget", sizes["64MiB"] / (64 * MIB), at_most=1)
    check("time / vmap", times["64MiB"] / times["vmap"], at_most=1.1)
    check("40 examples, scratch / budget", sizes["64MiB, 40 examples"] / (64 * MIB), at_most=1)
    check("40 examples / 4", times["64MiB, 40 examples"] / times["64MiB"], at_most=11)


def growth(budget):
    """Peak resident growth from before the inputs exist, and the bytes of inputs and results."""
    jax.jit(jnp.sin)(1.0).block_until_ready()
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    Path("/proc/self/clear_refs").write_text("5")  # a child starts with its parent's peak
    args = attention_inputs(8)
    results = jax.block_until_ready(jax.jit(budgeted(budget))(*args))
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    peak = int(status["VmHWM"].split()[0]) * 1024
    return peak - before, sum(x.nbytes for x in jax.tree.leaves((args, results)))


def resident_memory():
    for budget in (256 * MIB, 1024 * MIB):
        grown, held = in_subprocess(__name__, "growth", budget)
        sizes = {"growth": grown, "arguments and results": held}
        show(f"Peak resident memory, 8 examples, budget {budget // MIB} MiB", sizes, "MiB")
        check("(growth - arguments and results) / budget", (grown - held) / budget, at_most=1.25)


def planning():
    args, budgets = attention_inputs(4), iter(range(64 * MIB + 1, 65 * MIB))
    first, again = [], []
    for _ in range(5):
        fn = budgeted(next(budgets))  # a new budget misses the cache of decisions
        first.append(compiled(fn, *args)[1])
        again.append(compiled(fn, *args)[1])
    show("Trace and compile", {"with planning": min(first), "plan cached": min(again)}, "s")
    check("planning / one compile", min(first) / min(again) - 1, at_most=2)


def main():
    attention()
    resident_memory()
    planning()
