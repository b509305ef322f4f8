"""Eight LoRA adapters on SmolLM2, beside PEFT, which runs in `TORCH_PYTHON` or else in this one."""

import contextlib
import json
import os
import subprocess
import sys
import time

from benchmarks.adapters.adapter_contenders import SEQUENCES, STEPS, TOKENS
from benchmarks.timing import TORCH_PYTHON, check, show

RANKS, BUDGET = [2, 4, 6, 8, 10, 12, 14, 16], "512MiB"
ROUNDS, COMPILE_ROUNDS = 3, 5


class Contender:
    """Processes that run side by side, one for each list of ranks."""

    def __init__(self, stack, who, setting, *ranks):
        python = TORCH_PYTHON if who == "peft" else sys.executable
        command = [python, "-m", "benchmarks.adapters.adapter_contenders", who, json.dumps(setting)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._processes = [
            stack.enter_context(subprocess.Popen([*command, *map(str, own)], **pipes))
            for own in ranks
        ]
        self.answers = [self._answer()]

    def epoch(self):
        started = time.perf_counter()
        for process in self._processes:
            print(file=process.stdin, flush=True)
        self.answers.append(self._answer())
        return time.perf_counter() - started

    def _answer(self):
        return [json.loads(process.stdout.readline()) for process in self._processes][-1]


def compiling(ranks, budget):
    with contextlib.ExitStack() as stack:
        return Contender(stack, "compile_only", budget, ranks).answers[0]["compiling"]


def training():
    with contextlib.ExitStack() as stack:
        contenders = {
            "abreast": Contender(stack, "abreast", BUDGET, RANKS),
            "one adapter": Contender(stack, "abreast", BUDGET, RANKS[-1:]),
            "no budget": Contender(stack, "abreast", None, RANKS),
            "peft": Contender(stack, "peft", os.cpu_count(), RANKS),
            "peft in two processes": Contender(stack, "peft", 1, RANKS[::2], RANKS[1::2]),
        }
        turns = [{name: each.epoch() for name, each in contenders.items()} for _ in range(ROUNDS)]
    for name, each in contenders.items():
        if not each.answers[-1]["loss"] < each.answers[1]["loss"]:
            raise RuntimeError(f"{name} did not learn, so its time means nothing")

    tokens = len(RANKS) * STEPS * SEQUENCES * TOKENS
    speeds = {n: tokens / min(turn[n] for turn in turns) for n in contenders if n != "one adapter"}
    many, one = contenders["abreast"], contenders["one adapter"]
    print(f"{len(RANKS)} adapters in {many.answers[0]['programs']} program, within {BUDGET}")
    print("tokens a second: " + ", ".join(f"{name} {speed:.0f}" for name, speed in speeds.items()))
    check("ours / PEFT in turn", speeds["abreast"] / speeds["peft"], at_least=1.3)
    print(
        f"  ours / PEFT in two processes: {speeds['abreast'] / speeds['peft in two processes']:.2f}"
    )
    show(
        "peak memory of a process", {n: c.answers[-1]["peak"] for n, c in contenders.items()}, "MiB"
    )
    check("8 adapters / 1", many.answers[-1]["peak"] / one.answers[-1]["peak"], at_most=1.3)


def compile_times():
    for budget in BUDGET, None:
        turns = [
            (compiling(RANKS, budget), compiling(RANKS[-1:], budget)) for _ in range(COMPILE_ROUNDS)
        ]
        many, one = map(min, zip(*turns, strict=True))
        show(f"tracing and compiling, budget {budget}", {"8 adapters": many, "1 adapter": one}, "s")
        check("8 adapters / 1", many / one, at_most=1.3)


def main():
    training()
    compile_times()
