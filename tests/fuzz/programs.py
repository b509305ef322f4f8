"""Random member programs, as Python source.

Every expression is a vector of three floats. A member has its own vector `x`, matrix `w`, count
`n`, number `i` and `key`. All share the vector `s`, matrix `m`, count `c` and `common` key. `kind`
is a Python integer.
"""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np

from tests.fuzz import vocabulary

# Each capital letter in braces becomes a random expression of that sort; see `Writer.fill`.
ARITHMETIC = [
    *("jnp.sin({V})", "jnp.tanh({V})", "jax.nn.relu({V})", "jax.nn.softmax({V})", "jnp.abs({V})"),
    *("({V} + {V})", "({V} * {V})", "({V} - 0.5 * {V})", "jnp.maximum({V}, {V})"),
    *("jnp.where({V} > 0.1, {V}, {V})", "lax.stop_gradient({V})", "({V} * (kind + 1))"),
    "[jnp.cos, jnp.tanh, jnp.abs][kind]({V})",
]
SINGULAR = [
    *("jnp.sqrt(jnp.abs({V}))", "jnp.tanh({V} / {V})", "jnp.exp(jnp.log(jnp.abs({V})))"),
    "(lambda {A}: jnp.where({A} > 0, jnp.sqrt({A}), 0.0))({V})",
    "jax.nn.softmax(jnp.where({V} > 0.1, -jnp.inf, {V}))",
]
PRODUCTS = [
    *("({M} @ {V})", "({V} @ {M})", "jnp.tanh({M} @ {M}).mean(0)", "convolved({V}, {M})"),
    "jnp.einsum('i,ij,jk->k', {V}, {M}, {M})",
    "jnp.tanh(jnp.outer(jnp.linspace(-1, 1, 16), {V}) @ {M}).mean(0)",
]
REDUCTIONS = [
    *("({V} * {V}.sum())", "({V} + {V}.max())", "({V} + {V}.prod())", "jnp.cumsum({V})"),
    *("({V} + jax.nn.logsumexp({V}))", "({V} * jnp.linalg.norm({V}))", "jnp.sort({V})"),
]
INDEXING = [
    *("jnp.roll({V}, {N})", "{M}[{N}]", "{V}.at[{N}].set({V}[0])", "{V}[jnp.array([{N}, 0, 0])]"),
    *("{V}.at[jnp.array([{N}, 1])].add({V}[:2])", "({V} * {V}[jnp.argmax(x)])"),
    "lax.dynamic_slice_in_dim(jnp.concatenate([{V}, {V}]), {N}, 3)",
]
DRAWS = [
    *("({V} + jax.random.normal({K}, (3,)))", "jax.random.permutation({K}, {V})"),
    "jnp.where(jax.random.bernoulli({K}, 0.7, (3,)), {V}, 0.0)",
]
CONTROL = [
    "lax.cond({P}, lambda {A}: {I}, lambda {A}: {I}, {V})",
    "lax.cond({P}, lambda {A}: {I}, lambda {A}: {A}, {V})",
    "lax.switch({N}, [lambda {A}: {I}, lambda {A}: {I}, jnp.sin], {V})",
    "scanned(lambda {A}, {B}: jnp.tanh({I} + {B}), {V}, {M}, reverse={F})",
    "jax.checkpoint(lambda {A}: {I})({V})",
    "jax.jit(lambda {A}: {I})({V})",
]
ALWAYS = [ARITHMETIC, SINGULAR, PRODUCTS, REDUCTIONS, INDEXING, DRAWS, CONTROL, CONTROL]
ALWAYS += [ARITHMETIC, ["straight_through({V})"]]
# What JAX allows under some transforms only.
FEATURES = {
    "while": ["repeated({N}, lambda {A}: jnp.tanh({I}), {V})"],
    "custom_vjp": ["clipped_backward({V})", "steered_backward({V}, {V})"],
    "log": ["noted({V}, {S}, i)", "noted({V}, {S}, -1)"],
    "backward log": ["noted_backward({V}, {S}, i)"],
    "ref": ["counted({V}, counter)"],
    "rbg": ["({V} + jax.random.uniform(as_rbg({K}), (3,)))"],
    "unbatchable": ["unbatchable({V})"],
}
_CHOICES = {
    "M": ["w", "m", "w.T"],
    "N": ["n", "n", "c", "2"],
    "K": ["key", "common", "jax.random.fold_in(key, 1)", "jax.random.fold_in(common, n)"],
    "P": ["n > 1", "c > 1", "x[0] > 0.1", "s[1] < 0.1", "i % 2 == 0"],
    "F": ["False", "True"],
}


class Writer:
    def __init__(self, random, groups, choices):
        self.random, self.numbers = random, itertools.count()
        self.groups, self.choices = groups, choices

    def vector(self, names, depth):
        if depth <= 0:
            return self.random.choice([*names, names[-1]])
        return self.fill(self.random.choice(self.random.choice(self.groups)), names, depth)

    def fill(self, template, names, depth):
        """V is a vector, and I one inside a function of the new vectors A and B. S is a number."""
        number = next(self.numbers)
        fixed = {"A": f"a{number}", "B": f"b{number}", "S": str(number)}

        def part(match):
            letter = match[1]
            if letter == "V":
                return self.vector(names, depth - self.random.choice([1, 1, 2, 3]))
            if letter == "I":
                return self.vector([*names, fixed["A"]], depth - 1)
            return fixed.get(letter) or self.random.choice(self.choices[letter])

        return re.sub(r"\{(\w)\}", part, template)


def write_member(random, features, result):
    """The source of `member`. `result` is an expression of the last vector, `y`."""
    writer = Writer(random, ALWAYS + [FEATURES[name] for name in features] * 2, _CHOICES)
    return "\n    ".join(
        [
            "def member(kind, x, w, n, i, key, s, m, c, common, counter):",
            f"h = {writer.vector(['s', 'x'], random.randint(1, 3))}",
            f"y = {writer.vector(['s', 'x', 'h'], random.randint(1, 3))} * jnp.cos(h + x)",
            f"return {result}",
        ]
    )


def as_function(source):
    namespace = vars(vocabulary) | {"jax": jax, "jnp": jnp, "np": np, "__name__": "generated"}
    exec(source, namespace)
    return namespace["member"]
