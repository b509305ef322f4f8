"""What a generated program may call, besides JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

LOG = []


def noted(value, site, who):
    """`value`, and an entry in the log."""
    jax.debug.callback(lambda who: LOG.append((site, int(who))), who)
    return value


@jax.custom_vjp
def clipped_backward(value):
    return value


clipped_backward.defvjp(lambda value: (value, None), lambda _, g: (jnp.clip(g, -0.25, 0.25),))


@jax.custom_vjp
def steered_backward(value, steering):
    """Its result does not depend on `steering`, but its gradient does."""
    return 2 * value


steered_backward.defvjp(
    lambda value, steering: (2 * value, steering),
    lambda steering, g: (jnp.tanh(g * steering), g),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def noted_backward(value, site, who):
    return value


noted_backward.defvjp(
    lambda value, site, who: (value, who), lambda site, who, g: (noted(g, site, who), None)
)


@jax.custom_jvp
def straight_through(value):
    return jnp.tanh(value)


straight_through.defjvp(lambda values, tangents: (straight_through(*values), 3 * tangents[0]))


def with_slope(slope):
    """A function that is the same for all slopes, but for its derivative."""
    fn = jax.custom_jvp(jnp.tanh)
    fn.defjvp(lambda values, tangents: (jnp.tanh(*values), slope * tangents[0]))
    return fn


_reversed_p = Primitive("reversed_without_a_batching_rule")
_reversed_p.def_impl(jnp.flip)
_reversed_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_reversed_p, mlir.lower_fun(jnp.flip, multiple_results=False))
ad.deflinear2(_reversed_p, lambda cotangent, _: [jnp.flip(cotangent)])
unbatchable = _reversed_p.bind


def counted(value, counter):
    """Scales `value` by how often any member has come here before."""
    counter[...] += 1
    return value * (counter[...] % 3)


def convolved(value, matrix):
    image = jnp.outer(value, value)[None, None]
    return lax.conv(image, matrix[None, None], (1, 1), "SAME")[0, 0].mean(0)


def repeated(count, body, value):
    step = lambda state: (state[0] + 1, body(state[1]))  # noqa: E731
    return lax.while_loop(lambda state: state[0] < count, step, (0, value))[1]


def scanned(body, value, rows, reverse):
    def step(carry, row):
        return body(carry, row), carry

    last, earlier = lax.scan(step, value, rows, reverse=reverse)
    return last + earlier[1]


def as_rbg(key):
    return jax.random.wrap_key_data(jnp.tile(jax.random.key_data(key), 2), impl="rbg")


@jax.custom_jvp
def centred_derivative(value):
    """It is elementwise, and its derivative is not."""
    return jnp.sin(value)


centred_derivative.defjvp(lambda xs, ts: (centred_derivative(*xs), ts[0] - ts[0].mean()))


@jax.custom_vjp
def sorted_backward(value):
    """It can be padded, and its derivative cannot."""
    return value


sorted_backward.defvjp(lambda value: (value, None), lambda _, g: (jnp.sort(g),))


def gated(*values):
    first, second, third = jnp.split(jnp.concatenate(values) * 0.5, 3)
    return jnp.tanh(first) * second + third


def attended(value, matrix):
    """Three tokens, and as many heads as `matrix` has columns."""
    tokens = jnp.sin(jnp.arange(1.0, 4)[:, None] * (value[:, None] * matrix).ravel())
    heads = tokens.reshape(3, *matrix.shape[::-1])
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).mean((0, 1))


def channels(value, matrix):
    """A convolution from as many channels as `matrix` has rows, pooled and flattened."""
    image = jnp.sin(jnp.arange(1.0, 5)[None, :, None] * value)
    kernel = jnp.stack([matrix, 1 - matrix])
    features = lax.conv_general_dilated(
        image, kernel, [1], "SAME", None, None, ("NWC", "WIO", "NWC")
    )
    pooled = lax.reduce_window(features, -jnp.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID")
    return jnp.concatenate([matrix, -2 * matrix], 1) @ pooled.ravel()


def joined(vector, square, matrix):
    """One vector that depends on every entry, and on where it is."""
    wave = jnp.cos(jnp.arange(sum(matrix.shape)) + 0.0)
    return vector + jnp.concatenate([square, matrix], 1) @ wave
