"""A share of what `make fuzz` runs, and proof that it can fail."""

import pytest

import abreast as ab
from abreast.programs.packs._padding import Padding
from tests.fuzz.packs import PackTrial, check_pack
from tests.fuzz.searches import SearchTrial, check_search
from tests.fuzz.trials import HAZARD_CHECKS, Trial, check, without

# For each check, a trial that needs it. `make fuzz ARGS="--without NAME"` finds others.
WITNESSES = {
    "_unknown_primitive": 54,
    "_rule_of_shared_value": 1172,
    "_branch_not_taken": 17338,
    "_finished_member": 13507,
    "_effect_of_each_member": 902,
    "_random_draw": 750,
    "_hazards_of_rules": 12106,
    "can_fuse_gradient": 4165,
    "copies_leave_a_trace": 745,
}


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_equals_its_loop(seed):
    trial = Trial.of(seed)
    print(trial)
    assert check(trial) in ("same", "over budget")


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(10))
def test_a_random_pack_equals_its_loop(seed):
    trial = PackTrial.of(seed)
    print(trial)
    assert check_pack(trial).startswith(("same", "over budget"))


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(6))
def test_a_random_search_equals_its_loop(seed):
    trial = SearchTrial.of(seed)
    print(trial)
    assert check_search(trial).startswith("same")


@pytest.mark.extended
def test_a_pack_without_its_masks_is_caught(monkeypatch):
    trial = PackTrial.of(1)
    assert check_pack(trial) == "same, packed"
    ab.clear_caches()
    monkeypatch.setattr(Padding, "filled", lambda padding, array, *args, **kwargs: array)
    with pytest.raises(AssertionError):
        check_pack(trial)


@pytest.mark.extended
@pytest.mark.parametrize("name", HAZARD_CHECKS)
def test_the_removal_of_a_hazard_check_is_caught(name):
    trial = Trial.of(WITNESSES[name])
    trial.machine = "steps" if name == "can_fuse_gradient" else "real"  # which batches
    check(trial)
    with without(name), pytest.raises((AssertionError, NotImplementedError)):
        check(trial)
