"""Greedy text from eight adapters on SmolLM2, beside PEFT, which runs in `TORCH_PYTHON`."""

import contextlib
import json
import subprocess
import sys

import numpy as np

from benchmarks.adapters.generation_contenders import NEW_TOKENS, PROMPTS, RANKS
from benchmarks.timing import MIB, TORCH_PYTHON, check


def started(stack, who):
    """A function that has a contender's process do a job, and gives its answer."""
    python = sys.executable if who == "abreast" else TORCH_PYTHON
    command = [python, "-m", "benchmarks.adapters.generation_contenders", who]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(command, **pipes))

    def ask(**job):
        print(json.dumps(job), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return ask


def race(ours, theirs, rows):
    first = ours(rows=rows)
    contenders = {
        "abreast": lambda: ours(rows=rows),
        "PEFT mixed": lambda: theirs(rows=rows),
        "PEFT in turn": lambda: theirs(rows=rows, in_turn=True),
    }
    turns = [{name: run() for name, run in contenders.items()}]
    if rows == PROMPTS:  # these are short enough to repeat, but for the slowest
        turns.append(turns[0] | {name: contenders[name]() for name in ("abreast", "PEFT mixed")})
    speeds = {n: rows * NEW_TOKENS / min(turn[n]["seconds"] for turn in turns) for n in contenders}
    last = turns[-1]
    same = np.equal(last["abreast"]["tokens"], last["PEFT mixed"]["tokens"]).all(1).sum()
    print(f"{rows} rows, tokens a second: " + ", ".join(f"{n} {x:.0f}" for n, x in speeds.items()))
    print(f"  rows that equal PEFT's: {same}; seconds to compile: {first['compiling']:.1f}")
    peaks = (last[name]["peak"] / MIB for name in ("abreast", "PEFT in turn"))
    print("  peak memory so far, MiB: abreast {:.0f}, PEFT {:.0f}".format(*peaks))
    check("ours / PEFT's best", speeds.pop("abreast") / max(speeds.values()), at_least=1.3)


def main():
    with contextlib.ExitStack() as stack:
        ours, theirs = started(stack, "abreast"), started(stack, "peft")
        theirs(rows=PROMPTS, new=2)
        race(ours, theirs, PROMPTS)
        for new in NEW_TOKENS, 4 * NEW_TOKENS:
            answer = ours(rows=PROMPTS, new=new)
            each = (answer["seconds"] - answer["compiling"]) / new
            print(f"  {new} new tokens: {1e3 * each:.0f} ms a step")
        race(ours, theirs, PROMPTS * len(RANKS))  # every adapter on every prompt
