"""Handing each entry of a config to the functions that have a parameter of its name."""

import difflib
import inspect
from collections.abc import Callable, Collection, Sequence, Set
from typing import NamedTuple, NoReturn

from abreast.searching.configs._configs import Config, entry_names
from abreast.training.trace import Predict
from abreast.trees import PyTree, describe

BATCH_SIZE = "batch_size"
LOSS_ARGUMENTS = "member", "batch", "key"


class Taker(NamedTuple):
    """One of the user's functions.

    Attributes:
        argument: what it was given as.
        named: its parameters that an entry can fill.
        required: those of them that have no default.
        takes_any: whether it has `**kwargs`.
    """

    argument: str
    fn: Callable[..., PyTree]
    named: tuple[str, ...]
    required: tuple[str, ...]
    takes_any: bool

    @classmethod
    def of(cls, argument: str, fn: Callable[..., PyTree], fixed: Sequence[str]) -> "Taker":
        """`fixed` names its first arguments, which do not come from a config."""
        form = f"a function of ({', '.join(fixed) or 'entries'})"
        if not callable(fn):
            raise TypeError(f"`{argument}` must be {form}, not {describe(fn)}.")
        signature = inspect.signature(fn)
        try:
            filled = signature.bind_partial(*fixed).arguments
        except TypeError:
            raise TypeError(f"`{argument}` must be {form}, but takes {signature}.") from None
        rest = [p for name, p in signature.parameters.items() if name not in filled]
        named = [p for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        counts = [p.name for p in named if p.name == "step" and p.kind is p.KEYWORD_ONLY]
        given = ["training", *counts] if fixed is LOSS_ARGUMENTS else []  # by the fit
        required = tuple(p.name for p in named if p.default is p.empty and p.name not in given)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in rest)
        return cls(argument, fn, tuple(p.name for p in named), required, takes_any)


def names_by_argument(
    configs: Sequence[Config],
    takers: Sequence[Taker],
    for_all_configs: Collection[str],
    taken: Collection[str] = (),
) -> dict[str, list[str]]:
    """The entries that each function gets. A `**kwargs` gets those that none has by name.

    Args:
        for_all_configs: the caller's keywords that users may mistake for entries.
        taken: the entries that the caller takes itself.
    """
    named = {*taken, *(name for taker in takers for name in taker.named)}
    for index, config in enumerate(configs):
        if not any(taker.takes_any for taker in takers):
            for name in (name for name in config if name not in named):
                _refuse(name, index, named - config.keys() or named, takers, for_all_configs)
        _check_none_lacking(index, config, takers)
    names = entry_names(configs)
    return {
        taker.argument: [
            n for n in names if n in taker.named or (taker.takes_any and n not in named)
        ]
        for taker in takers
    }


def _refuse(
    name: str, index: int, known: Set[str], takers: Sequence[Taker], for_all: Collection[str]
) -> NoReturn:
    """For an entry that nothing takes."""
    make, arguments = takers[0], [taker.argument for taker in takers]
    call = "sweep" if "step" in arguments else "search"
    if name in for_all:
        raise TypeError(f"{name!r} cannot be in a config. Give `{call}` one for them all.")
    if name != "key" and name in inspect.signature(make.fn).parameters:
        raise TypeError(
            f"`make` gets a random key first, so {name!r} cannot take an entry. "
            f"Write `make(key, {name}, ...)`."
        )
    nearest = (
        f" The nearest name is {_nearest(name, known)!r}, among {sorted(known)}." if known else ""
    )
    ready = " `optimizer` is made already: pass optax.adam, not optax.adam(1e-3)."
    raise TypeError(
        f"Nothing takes the entry {name!r} of config {index}.{nearest} Rename it, or add that "
        f"parameter to one of {arguments}.{'' if {'optimizer', 'step'} & {*arguments} else ready}"
    )


def _check_none_lacking(index: int, config: Config, takers: Sequence[Taker]) -> None:
    for taker in takers:
        for name in (name for name in taker.required if name not in config):
            nearest = f" Its nearest entry is {_nearest(name, config)!r}." if config else ""
            raise TypeError(
                f"`{taker.argument}` needs {name!r}, which config {index} lacks.{nearest} Add "
                "it to the config, or give the parameter a default."
            )


def defaults_of(*functions: object) -> dict[str, object]:
    """The default of each parameter of those that are functions, or `Parameter.empty`."""
    signatures = (inspect.signature(fn) for fn in functions if callable(fn))
    return {name: p.default for each in signatures for name, p in each.parameters.items()}


def check_takes_no_entries(predict: Predict | None, configs: Sequence[Config]) -> None:
    """It would quietly run with its default."""
    if predict is not None:
        named = Taker.of("predict", predict, ["member", "batch"]).named
        for name in (name for name in entry_names(configs) if name in named):
            raise TypeError(
                f"`predict` has a parameter {name!r}, but it gets no entries, since a blend calls "
                "it on any member. Have `make` put what it needs into the member."
            )


def _nearest(name: str, names: Collection[str]) -> str:
    return difflib.get_close_matches(name, sorted(names), n=1, cutoff=0)[0]
