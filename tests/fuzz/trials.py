"""One seed gives a program, a way to map it and a transform. The oracle is a Python loop."""

import dataclasses
import functools
from random import Random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import abreast as ab
from abreast.mapping.plan import _candidates, _hazards
from abreast.mapping.run import _runner
from abreast.programs._jax_versions import SCAN_DROPS_RULES
from tests.fuzz import vocabulary
from tests.fuzz.programs import as_function, write_member
from tests.hardware import FOND_OF_STEPS, FOND_OF_UNROLLING, pretending

MACHINES = {"real": {}, "steps": FOND_OF_STEPS, "side by side": FOND_OF_UNROLLING}
TOLERANCE = 2e-4
HAZARD_CHECKS = [check.__name__ for check in _hazards.CHECKS]
HAZARD_CHECKS += ["_hazards_of_rules", "can_fuse_gradient", "copies_leave_a_trace"]


def _weighted(f):
    """A scalar for which each member has another cotangent."""

    def loss(floats, others):
        flat = jnp.concatenate([y.ravel() for y in jax.tree.leaves(f(floats, others))])
        return jnp.sin(1.0 + jnp.arange(flat.size)) @ flat

    return loss


def _grad(f):
    return jax.value_and_grad(_weighted(f))


def _own_grad(f):
    def of_own(own, shared, others):
        return _weighted(f)((own, shared), others)

    return lambda floats, others: jax.value_and_grad(of_own)(*floats, others)


def _jvp(f):
    def with_tangent(floats, others):
        directions = jax.tree.map(lambda x: jnp.cos(jnp.arange(x.size)).reshape(x.shape), floats)
        return jax.jvp(lambda floats: f(floats, others), (floats,), (directions,))

    return with_tangent


def _of_root(f):
    return lambda *args: jax.tree.map(lambda y: jnp.sqrt(jnp.abs(y)), f(*args))


_FORWARD = ["while", "custom_vjp", "log", "ref", "rbg", "unbatchable"]
_REVERSE = ["custom_vjp", "log", "backward log", "rbg", "unbatchable"]
# Each transform, and the features that JAX allows under it. "vmap" goes around the others.
TRANSFORMS = {
    "value": (lambda f: f, _FORWARD),
    "grad": (_grad, _REVERSE),
    "grad of own": (_own_grad, _REVERSE),
    "grad of root": (lambda f: _own_grad(_of_root(f)), _REVERSE),
    "jvp": (_jvp, ["while", "log", "rbg", "unbatchable"]),
    "jvp of grad": (lambda f: _jvp(_own_grad(f)), ["rbg"]),
}
_UNDER_VMAP = {"while", "custom_vjp"}  # with the others, jax.vmap itself differs from a loop


@dataclasses.dataclass
class Trial:
    seed: int
    source: str
    kinds: list[int]
    transform: str
    jit: bool
    vmap: bool
    out_axes: int | str
    options: dict
    devices: int
    machine: str  # the others give these programs the plans of large ones

    @classmethod
    def of(cls, seed):
        random = Random(seed)
        transform = random.choice([*TRANSFORMS, "value", "value", "grad", "grad of own"])
        vmap, devices = random.random() < 0.15, random.choice([1, 1, 1, 1, 2, 4])
        allowed = set(TRANSFORMS[transform][1]) - ({"ref"} if devices > 1 else set())
        allowed = sorted(allowed & _UNDER_VMAP if vmap else allowed)
        features = random.sample(allowed, min(len(allowed), random.choice([0, 1, 1, 2])))
        features += ["while"] * ("while" in allowed and random.random() < 0.5)
        result = random.choice(["y", "(y * y).sum()", "y.sum()", "{'y': y, 'h': h.mean()}"])
        source = write_member(random, features, result)
        if SCAN_DROPS_RULES and transform == "jvp of grad" and "scanned" in source:
            # There the loop itself would lose the rules.
            source = source.replace("jax.nn.relu", "jnp.abs")
            source = source.replace("straight_through", "jnp.tanh")
        kinds = random.choice([1, 1, 1, 2, 3])
        options = random.choice(
            [{}, {}, {}, {"chunk": random.randint(1, 4)}, {"memory": 1 << random.randint(11, 14)}]
        )
        if random.random() < 0.5:
            options["strategy"] = random.choice(["vmap", "vmap", "scan", "loop"])
        return cls(
            *(seed, source, [random.randrange(kinds) for _ in range(random.randint(1, 7))]),
            *(transform, random.random() < 0.6, vmap),
            random.choice([0, 0, -1, "sum", "mean"]),
            *(options, devices, random.choice(["real", "steps", "steps", "side by side"])),
        )

    def __str__(self):
        settings = {name: value for name, value in vars(self).items() if name != "source"}
        return f"{settings}\n{self.source}"

    def inputs(self, special):
        """Floats to differentiate, and the rest. `special` stands in for a fifth of the floats."""
        rng, members = np.random.default_rng(self.seed), len(self.kinds)

        def floats(*shape):
            values = rng.standard_normal((2, *shape) if self.vmap else shape)
            if special:
                values = np.where(rng.random(values.shape) < 0.2, rng.choice(special), values)
            return values.astype(np.float32)

        own, shared = (floats(members, 3), floats(members, 3, 3)), (floats(3), floats(3, 3))
        counts = rng.integers(0, 4, members + 1, np.int32)
        common, *keys = jax.random.split(jax.random.key(self.seed), members + 1)
        others = (counts[1:], np.arange(members, dtype=np.int32), jnp.stack(keys))
        return jax.device_put(((own, shared), (others, (counts[0], common))))

    def member(self):
        return as_function(self.source)

    def map_options(self):
        options = self.options | {"out_axes": self.out_axes}
        if self.devices > 1:
            options["mesh"] = jax.sharding.Mesh(jax.devices()[: self.devices], ("members",))
        return options

    def mapped(self, member, counter, floats, others):
        own, shared = (*floats[0], *others[0]), (*floats[1], *others[1], counter)
        options = self.map_options()
        if not any(self.kinds):
            return ab.vmap(functools.partial(member, 0), (0,) * 5 + (None,) * 5, **options)(
                *own, *shared
            )
        names = list(map(str, self.kinds))  # a number would become an array
        return ab.map(lambda name, *own: member(int(name), *own, *shared), names, *own, **options)

    def looped(self, member, counter, floats, others):
        own, shared = (*floats[0], *others[0]), (*floats[1], *others[1], counter)
        results = [member(kind, *(x[i] for x in own), *shared) for i, kind in enumerate(self.kinds)]
        return self.joined(results)

    def joined(self, results):
        def joined(*rows):
            if isinstance(self.out_axes, int):
                return jnp.stack(rows, self.out_axes)
            return getattr(jnp.stack(rows), self.out_axes)(0)

        return jax.tree.map(joined, *results)

    def runners(self):
        """Ours and the oracle. Each returns its results and its effects."""
        member, transform = self.member(), TRANSFORMS[self.transform][0]
        counter = jax.new_ref(jnp.int32(0)) if "counter)" in self.source.split("\n", 1)[1] else None
        ours = transform(functools.partial(self.mapped, member, counter))
        theirs = transform(
            functools.partial(self.looped, jax.jit(member, static_argnums=0), counter)
        )
        if self.vmap:
            ours, theirs = jax.vmap(ours, (0, None)), _twice(theirs)
        ours = jax.jit(ours) if self.jit else ours
        return (functools.partial(self._observed, run, counter) for run in (ours, theirs))

    def _observed(self, run, counter, floats, others):
        vocabulary.LOG.clear()
        if counter is not None:
            counter[...] = jnp.int32(0)
        results = jax.tree.map(np.asarray, run(floats, others))
        jax.effects_barrier()
        # A backward pass may run the forward one again.
        log = sorted(set(vocabulary.LOG) if "grad" in self.transform else vocabulary.LOG)
        return results, (log, None if counter is None else int(counter[...]))


def _twice(run):
    def stacked(floats, others):
        results = [run(jax.tree.map(lambda x, i=i: x[i], floats), others) for i in range(2)]
        return jax.tree.map(lambda *rows: jnp.stack(rows), *results)

    return stacked


def _agree(actual, expected):
    """For each number, whether it is the oracle's, at the scale of its array."""
    scale = 1 + np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.isclose(actual, expected, rtol=0, atol=TOLERANCE * scale, equal_nan=True)


def _wrong_numbers(trial, actual, expected):
    """A mask for each array. A derivative counts only where the loop's is finite."""
    assert jax.tree.map(np.shape, actual) == jax.tree.map(np.shape, expected)
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return [~_agree(a, b) & (np.isfinite(b) | (trial.transform == "value")) for a, b in pairs]


def _is_unstable(trial, oracle, floats, others, expected):
    """Whether the loop itself gives other results uncompiled, or as its inputs' last bits move."""
    with jax.disable_jit():  # whether a convolution's padding meets an infinity is XLA's choice
        if any(map(np.any, _wrong_numbers(trial, oracle(floats, others)[0], expected))):
            return True
    rng = np.random.default_rng(0)
    for _ in range(8):
        moved = jax.tree.map(lambda x: x * np.float32(1 + rng.normal(0, 4e-7, x.shape)), floats)
        if any(map(np.any, _wrong_numbers(trial, oracle(moved, others)[0], expected))):
            return True
    return False


def check(trial):
    """Raises if ours differs. Returns "same", "unstable", or "over budget" if that was refused."""
    ab.clear_caches()
    ours, oracle = trial.runners()
    outcome = "same"
    with pretending(**MACHINES[trial.machine]):
        for special in ([], [0.0], [np.inf, -np.inf]):
            floats, others = trial.inputs(special)
            expected, expected_effects = oracle(floats, others)
            try:
                actual, effects = ours(floats, others)
            except ValueError as error:
                if "`memory` allows" not in str(error):
                    raise
                return "over budget"
            assert effects == expected_effects, f"effects {effects}, not {expected_effects}"
            if any(map(np.any, _wrong_numbers(trial, actual, expected))):
                is_unstable = _is_unstable(trial, oracle, floats, others, expected)
                assert is_unstable, f"with {special} among the inputs:\n{actual}\nnot\n{expected}"
                outcome = "unstable"
    return outcome


def without(name):
    """A context in which one of `HAZARD_CHECKS` finds nothing."""
    if name == "can_fuse_gradient":
        return mock.patch.object(_candidates, name, lambda program: True)
    if name == "copies_leave_a_trace":
        return mock.patch.object(_runner, name, lambda program: False)
    if name == "_hazards_of_rules":
        return mock.patch.object(_hazards, name, lambda eqn, own: ())
    return mock.patch.object(_hazards, "CHECKS", [c for c in _hazards.CHECKS if c.__name__ != name])
