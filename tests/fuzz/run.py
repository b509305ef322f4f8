"""Holds random programs to a Python loop, and prints each one that differs."""

import argparse
import collections
import contextlib
import multiprocessing
import sys
import traceback

import conftest  # noqa: F401  # the devices and compiler settings of the tests
from tests.fuzz.packs import PackTrial, check_pack
from tests.fuzz.searches import SearchTrial, check_search
from tests.fuzz.trials import HAZARD_CHECKS, Trial, check, without

SUBJECTS = {
    "maps": (Trial, check),
    "packs": (PackTrial, check_pack),
    "searches": (SearchTrial, check_search),
}


def outcome_of(job):
    seed, removed, subject = job
    cls, check = SUBJECTS[subject]
    trial = cls.of(seed)
    try:
        with without(removed) if removed else contextlib.nullcontext():
            return check(trial)
    except Exception:
        print(f"\n{trial}\n{traceback.format_exc(limit=-2)}", flush=True)
        return "DIFFERENT"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    parser.add_argument("--without", choices=HAZARD_CHECKS, help="switches a hazard check off")
    for name, text in ("packs", "kinds differ in sizes"), ("searches", "configs differ in floats"):
        parser.add_argument(f"--{name}", action="store_const", const=name, dest="of", help=text)
    arguments = parser.parse_args()

    seeds = range(arguments.first, arguments.first + arguments.programs)
    jobs, outcomes = (
        [(seed, arguments.without, arguments.of or "maps") for seed in seeds],
        collections.Counter(),
    )
    # A process that never ends would run out of memory mappings for its compiled programs.
    with multiprocessing.get_context("spawn").Pool(
        arguments.processes, maxtasksperchild=10
    ) as pool:
        for done, outcome in enumerate(pool.imap(outcome_of, jobs, chunksize=10), start=1):
            outcomes[outcome] += 1
            if done % 100 == 0 or done == len(jobs):
                print(f"{done} programs: {dict(outcomes)}", flush=True)
    sys.exit(bool(outcomes["DIFFERENT"]))


if __name__ == "__main__":
    main()
