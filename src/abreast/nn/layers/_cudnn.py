"""cuDNN's attention, for calls that nobody differentiates.

JAX's own wrapper has no forward derivative, and refuses some masks and lengths only once it is
batched or differentiated. The primitive here takes all transforms on itself, so that none reaches
cuDNN's call. Its derivatives are those of our own form.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from abreast.nn.layers._attend import Attend, Mask
from abreast.nn.layers._documents import may_see
from abreast.programs import (
    LOWERED_AS,
    Hardware,
    Tangents,
    evaluate,
    hardware_of,
    moving,
    push_forward,
    trace,
)
from abreast.support import is_symbolic

_AMPERE = 8.0
_HEAD_SIZES = range(8, 129, 8)
_MOST_EXAMPLES = 65_535  # its kernels fail to launch for more
_MOST_MASKED_SCORES = 1 << 28  # it takes a mask as a bias for each, where ours works in blocks
# Its operands are q, k, v and perhaps a mask, each with the examples on axis 0.
_attention_p = Primitive("abreast_attention")


def suits_cudnn(q: Array, k: Array, v: Array, mask: Mask, hardware: Hardware) -> bool:
    """For arrays of shape `(examples, tokens, heads, size)`, and no dropout."""
    if hardware.capability < _AMPERE or is_symbolic(*q.shape, *k.shape):
        return False
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in (q, k, v))
    return (
        q.dtype == k.dtype == v.dtype
        and q.dtype in (jnp.bfloat16, jnp.float16)
        and q.shape[-1] in _HEAD_SIZES
        and 0 not in (q.size, k.size)
        and k.shape[1] > 1
        and (mask is None or q.shape[1] % 2 == k.shape[1] % 2 == 0)
        and all(mesh.empty for mesh in meshes)
    )


def attend_by_cudnn(attend: Attend, q: Array, k: Array, v: Array, mask: Mask = None) -> Array:
    """As `attend.all_heads`."""
    # Maps add examples, so this is asked again for each.
    examples, queries = q.shape[:2]
    masked_scores = 0 if mask is None else examples * queries * k.shape[1]
    if is_symbolic(examples) or examples > _MOST_EXAMPLES or masked_scores > _MOST_MASKED_SCORES:
        return attend.all_heads(q, k, v, mask, None)
    operands = (q, k, v) if mask is None else (q, k, v, mask)
    fused = functools.partial(attend_fused, causal=attend.causal, kernel="cudnn")
    try:
        program, closed_over = trace(fused, list(map(jax.typeof, operands)))
    except (NotImplementedError, RuntimeError):  # cuDNN is missing, or too old for this card
        return attend.all_heads(q, k, v, mask, None)
    assert not closed_over
    # JAX must see that program among the parameters, or it will not lower it with its devices.
    params = {"causal": attend.causal, "most_scores": attend.most_scores, LOWERED_AS: program}
    y: Array = _attention_p.bind(*operands, **params)
    return y


def attend_fused(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask = None,
    *,
    causal: bool,
    kernel: Literal["xla", "cudnn"],
) -> Array:
    """JAX's own kernel."""
    if mask is None:
        return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation=kernel)
    shape = len(q), q.shape[1], k.shape[1]
    if mask.ndim == 2:
        mask = mask[:, None] if mask.dtype == bool else may_see(mask, mask)
    allowed = jnp.broadcast_to(mask.astype(bool), shape)
    allowed = jnp.tril(allowed) if causal else allowed
    sees_any = allowed.any(-1, keepdims=True)
    visible = (allowed | ~sees_any)[:, None]
    y = jax.nn.dot_product_attention(q, k, v, mask=visible, implementation=kernel)
    return jnp.where(sees_any[..., None], y, 0)


def _attend_of(params: dict[str, Any]) -> Attend:
    return Attend(params["causal"], 0, params["most_scores"])


def _own_form(q: Array, k: Array, v: Array, mask: Mask = None, **params: Any) -> Array:
    return _attend_of(params).all_heads(q, k, v, mask, None)


def _on_cuda(*operands: Array, **params: Any) -> Array:
    return evaluate(params[LOWERED_AS], *operands)[0]


def _eagerly(*operands: Array, **params: Any) -> Array:
    return (_on_cuda if hardware_of(operands).capability else _own_form)(*operands, **params)


def _jvp(operands: Sequence[Array], tangents: Tangents, **params: Any) -> tuple[Array, Array]:
    moved = moving(tangents)
    (y,), (tangent,) = push_forward(lambda *arrays: [_own_form(*arrays, **params)], operands, moved)
    return y, tangent


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[Array, int]:
    """The mapped axis becomes more examples."""
    batched = jax.vmap(lambda *arrays: arrays, tuple(axes))(*operands)
    if not batched[0].size:
        return batched[0], 0
    y = attend_by_cudnn(_attend_of(params), *(jax.lax.collapse(x, 0, 2) for x in batched))
    return y.reshape(batched[0].shape), 0


_attention_p.def_impl(_eagerly)
_attention_p.def_abstract_eval(lambda q, *_, **__: q)
mlir.register_lowering(_attention_p, mlir.lower_fun(_own_form, multiple_results=False))
mlir.register_lowering(_attention_p, mlir.lower_fun(_on_cuda, multiple_results=False), "cuda")
ad.primitive_jvps[_attention_p] = _jvp
batching.primitive_batchers[_attention_p] = _batch
