"""Handing each entry of a config to the functions that have a parameter of its name."""

import contextlib
import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import optax

from abreast.searching._configs import Config, entry_names
from abreast.training.trace import LossFunction, OptimizerLike, Predict, is_transformation
from abreast.trees import PyTree, describe, positions_of_equals, static_key

BATCH_SIZE = "batch_size"
_FOR_ALL_CONFIGS = "epochs", "patience", "folds", "seeds", "steps_per_epoch", "drop_last"
_LOSS_ARGUMENTS = "member", "batch", "key"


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
        given = ["training", *counts] if fixed is _LOSS_ARGUMENTS else []  # by the fit
        required = tuple(p.name for p in named if p.default is p.empty and p.name not in given)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in rest)
        return cls(argument, fn, tuple(p.name for p in named), required, takes_any)


class Handout:
    """Who gets which entry. A `**kwargs` gets those that no function has by name."""

    def __init__(self, configs: Sequence[Config], takers: Sequence[Taker]) -> None:
        self._configs, self._takers = configs, takers
        self._named = {BATCH_SIZE, *(name for taker in takers for name in taker.named)}
        for index, config in enumerate(configs):
            self._check_all_taken(index, config)
            self._check_none_lacking(index, config)

    def names_for(self, taker: Taker) -> list[str]:
        return [
            name
            for name in entry_names(self._configs)
            if name in taker.named or (taker.takes_any and name not in self._named)
        ]

    def bound(self, taker: Taker) -> list[Callable[..., PyTree]]:
        return bound_to(taker.fn, self._configs, self.names_for(taker))

    def _check_all_taken(self, index: int, config: Config) -> None:
        if any(taker.takes_any for taker in self._takers):
            return
        for name in (name for name in config if name not in self._named):
            self._check_not_misplaced(name)
            arguments = [taker.argument for taker in self._takers]
            nearest = _nearest(name, self._named - config.keys() or self._named)
            ready = " `optimizer` is made already: pass optax.adam, not optax.adam(1e-3)."
            raise TypeError(
                f"Nothing takes the entry {name!r} of config {index}. The nearest name is "
                f"{nearest!r}, among {sorted(self._named)}. Rename it, or add that parameter to "
                f"one of {arguments}.{'' if 'optimizer' in arguments else ready}"
            )

    def _check_not_misplaced(self, name: str) -> None:
        if name in _FOR_ALL_CONFIGS:
            raise TypeError(f"{name!r} cannot be in a config. Give `search` one for them all.")
        make = self._takers[0]
        if name != "key" and name in inspect.signature(make.fn).parameters:
            raise TypeError(
                f"`{make.argument}` gets a random key first, so {name!r} cannot take an entry. "
                f"Write `{make.argument}(key, {name}, ...)`."
            )

    def _check_none_lacking(self, index: int, config: Config) -> None:
        for taker in self._takers:
            for name in (name for name in taker.required if name not in config):
                nearest = f" Its nearest entry is {_nearest(name, config)!r}." if config else ""
                raise TypeError(
                    f"`{taker.argument}` needs {name!r}, which config {index} lacks.{nearest} Add "
                    "it to the config, or give the parameter a default."
                )


class Functions:
    """The user's functions with the entries of each config. Lists are by config, or empty."""

    def __init__(
        self,
        configs: Sequence[Config],
        make: Callable[..., PyTree],
        loss: LossFunction,
        validation_loss: LossFunction | None,
        optimizer: OptimizerLike,
    ) -> None:
        takers = [Taker.of("make", make, ["key"]), Taker.of("loss", loss, _LOSS_ARGUMENTS)]
        if validation_loss is not None:
            takers.append(Taker.of("validation_loss", validation_loss, _LOSS_ARGUMENTS))
        if not is_transformation(optimizer):
            takers.append(Taker.of("optimizer", optimizer, []))
        handout = Handout(configs, takers)
        bound = {taker.argument: handout.bound(taker) for taker in takers}
        self.makers, self.made_from = bound["make"], handout.names_for(takers[0])
        self.losses, self.validation_losses = bound["loss"], bound.get("validation_loss", [])
        if validation_loss is loss:
            self.validation_losses = self.losses
        self.optimizers = [optimizer] * len(configs)
        for alike in positions_of_equals(bound.get("optimizer", [])):
            made = _checked_optimizer(bound["optimizer"][alike[0]](), alike[0], configs[alike[0]])
            for index in alike:
                self.optimizers[index] = made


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


def _checked_optimizer(made: object, index: int, config: Config) -> OptimizerLike:
    if not is_transformation(made):
        raise TypeError(
            f"`optimizer` must return an optax optimizer, but for config {index} it gives "
            f"{describe(made)}."
        )
    # Optax first looks at a value, such as a rate, when it is used.
    parts = optax.with_extra_args_support(made)
    return optax.GradientTransformationExtraArgs(*map(_noting(index, config), parts))


class _Bound(functools.partial[PyTree]):
    """A function with its entries. An error in it names `config`, which is an index and a dict."""

    config: tuple[int, Config]

    def __call__(self, /, *args: PyTree, **kwargs: object) -> PyTree:
        with _noting(*self.config):
            return super().__call__(*args, **kwargs)


def bound_to(
    fn: Callable[..., PyTree], configs: Sequence[Config], names: Collection[str]
) -> list[Callable[..., PyTree]]:
    """For each config, `fn` with its entries of those names. Equal entries give one object."""

    entries = [{name: config[name] for name in names if name in config} for config in configs]
    found: dict[int, Callable[..., PyTree]] = {}
    for alike in positions_of_equals(map(static_key, entries)):
        bound = _Bound(fn, **entries[alike[0]])
        bound.config = alike[0], configs[alike[0]]
        found |= dict.fromkeys(alike, bound)
    return [found[index] for index in range(len(configs))]


@contextlib.contextmanager
def _noting(index: int, config: Config) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was raised for config {index}: {config}")
        raise


def _nearest(name: str, names: Collection[str]) -> str:
    return difflib.get_close_matches(name, sorted(names), n=1, cutoff=0)[0]
