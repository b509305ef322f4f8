"""Configs, and the user's functions and members with the entries of each."""

from abreast.searching.configs._configs import Config, GivenConfigs, checked_configs, entry_names
from abreast.searching.configs._making import create_members
from abreast.searching.configs._takers import (
    BATCH_SIZE,
    LOSS_ARGUMENTS,
    Taker,
    check_takes_no_entries,
    defaults_of,
    names_by_argument,
)
from abreast.searching.configs._variants import Variants, bound_to, optimizers, with_entries
