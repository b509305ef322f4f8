import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import abreast as ab
from tests.helpers import assert_close, equations, keys, loop, normal


def count_kinds(items):
    members = ab.Members([{"w": jnp.ones(1), "v": item} for item in items])
    return ab.explain(lambda m: ab.map(lambda member: member["w"], m), members)[0].kinds


def mlp(seed, depth=1, activation=jax.nn.relu):
    return eqx.nn.MLP(3, 2, 4, depth, activation, key=jax.random.key(seed))


def test_each_member_keeps_its_own_activation_and_dropout_rate():
    x, key = normal(0, 3), jax.random.key(0)
    nets = [mlp(0), mlp(0, activation=jnp.tanh)]
    assert_close(ab.Members(nets)(x), loop(lambda net: net(x), nets))
    dropouts, ones = [eqx.nn.Dropout(0.1), eqx.nn.Dropout(0.5)], jnp.ones(50)
    expected = loop(lambda layer: layer(ones, key=key), dropouts)
    assert_close(ab.Members(dropouts)(ones, key=key), expected)
    assert_close(ab.map(lambda layer: layer(ones, key=key), dropouts), expected)


def test_depths_one_two_one_come_back_in_order_from_two_kinds():
    nets, x = [mlp(0), mlp(1, depth=2), mlp(2)], normal(0, 3)
    members = ab.Members(nets)
    assert ab.explain(members, x)[0].kinds == 2
    assert_close(jax.jit(lambda m: m(x))(members), loop(lambda net: net(x), nets))
    gradient = jax.grad(lambda m: (m(x) ** 2).sum())(members)
    for got, net in zip(gradient, nets, strict=True):
        expected = eqx.filter_grad(lambda n: (n(x) ** 2).sum())(net)
        assert_close(eqx.filter(got, eqx.is_array), expected)


def test_static_values_differ_by_type_or_value():
    assert count_kinds([1, 1.0, True, 1]) == 3
    assert count_kinds([0.0, -0.0]) == 2
    assert count_kinds([float("nan"), float("nan")]) == 1
    assert count_kinds([{1}, {1}, {2}]) == 2


def test_functions_are_equal_by_code_defaults_and_closure():
    def scaled(factor):
        return lambda x: x * factor

    def recursive():
        def f(n):
            return n and f(n - 1)

        return f

    assert count_kinds([scaled(2), scaled(2), scaled(3), scaled(2.0)]) == 3
    assert count_kinds([scaled(np.ones(2)), scaled(np.ones(2)), scaled(np.zeros(2))]) == 2
    assert count_kinds([lambda x, a=a: x + a for a in (1, 2, 1)]) == 2
    assert count_kinds([functools.partial(max, a) for a in (1, 2, 1)]) == 2
    assert count_kinds([lambda x: x + 1, lambda x: x + 1, lambda x: x + 2]) == 2
    assert count_kinds([recursive(), recursive()]) == 1


@given(st.lists(st.integers(1, 3), min_size=1, max_size=6), st.data())
def test_indexing_and_replace_match_a_list(widths, data):
    items = [{"w": normal(i, width)} for i, width in enumerate(widths)]
    members, positions = ab.Members(items), st.integers(-len(items), len(items) - 1)
    chosen = data.draw(st.lists(positions, min_size=1, max_size=4))
    assert_close(members[chosen[0]], items[chosen[0]])
    assert_close(members[chosen], ab.Members([items[i] for i in chosen]))
    assert_close(list(members[::-1]), items[::-1])
    new = {"w": normal(99, data.draw(st.integers(1, 4)))}
    replaced = members.replace(chosen[0], new)
    assert_close(list(members), items)
    items[chosen[0]] = new
    assert_close(replaced, ab.Members(items))


@pytest.mark.parametrize("index", [99, -9, [0, 8], jnp.array(8), np.ones(3, bool)])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError, match="`index`"):
        ab.Members([{"w": jnp.ones(1)}] * 8)[index]


def test_bad_input():
    members = ab.Members([{"w": jnp.ones(1)}] * 3)
    with pytest.raises(ValueError, match="`items` is empty"):
        ab.Members([])
    with pytest.raises(TypeError, match="`shared` must be a function"):
        ab.Members([{}], shared="w")
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda i: members[i])(0)
    with pytest.raises(ValueError, match=r"3 rows at \['w'\]"):
        jax.tree.map(lambda x: x[:2], members)[0]
    with pytest.raises(ValueError, match="one key for each member"):
        ab.Members.create(lambda key: key, jax.random.key(0))
    with pytest.raises(TypeError, match="cannot be called"):
        members(1)


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_create_equals_a_loop(impl):
    def make(key):
        return {"w": jax.random.normal(key, (3,)), "b": jnp.zeros(2), "rate": 0.5}

    some = jax.random.split(jax.random.key(0, impl=impl), 3)
    assert_close(ab.Members.create(make, some), ab.Members([make(key) for key in some]))


def test_create_repeats_what_does_not_depend_on_the_key():
    constants = {"bias": jnp.arange(3.0), "weak": jnp.asarray(2.0), "key": jax.random.key(1)}

    def create(keys):
        return ab.stack(list(ab.Members.create(lambda key: (key, constants), keys)))

    expected = jax.vmap(lambda key: (key, constants))(keys(5))
    assert_close(create(keys(5)), expected)
    assert jax.tree.map(jax.typeof, create(keys(5))) == jax.tree.map(jax.typeof, expected)
    traced = jax.make_jaxpr(lambda: ab.Members.create(lambda key: constants, keys(5)))()
    assert all(constant.size <= 3 for constant in traced.consts)


def test_create_traces_once():
    calls = []
    ab.Members.create(lambda key: calls.append(1) or {"w": jax.random.normal(key)}, keys(50))
    assert calls == [1]


def test_shared_leaves_are_stored_once_and_sum_their_gradients():
    body = normal(0, 3)
    items = [{"body": body, "head": normal(i, width)} for i, width in enumerate([2, 1, 2])]
    members = ab.Members(items, shared=lambda path: "body" in path)
    assert sorted(leaf.shape for leaf in jax.tree.leaves(members)) == [(1, 1), (2, 2), (3,)]

    def score(member):
        return member["body"].sum() * member["head"].sum()

    gradient = jax.grad(lambda m: ab.map(score, m, out_axes="sum"))(members)
    assert_close(gradient[1]["body"], sum(jax.grad(score)(item)["body"] for item in items))
    assert len(jax.tree.leaves(members.replace(1, items[0])[[0, 1]])) == 2
    with pytest.raises(ValueError, match=r"\['body'\], but `item`"):
        members.replace(0, {**items[0], "body": body + 1})
    with pytest.raises(ValueError, match=r"\['head'\], but members 0 and 2"):
        ab.Members(items, shared=lambda path: True)


def test_create_refuses_a_shared_leaf_that_depends_on_the_key():
    def make(key):
        return {"body": jnp.ones(3), "head": jax.random.normal(key)}

    members = ab.Members.create(make, keys(4), shared=lambda path: "body" in path)
    assert [leaf.shape for leaf in jax.tree.leaves(members)] == [(3,), (4,)]
    with pytest.raises(ValueError, match=r"\['head'\], which `make` derives from its key"):
        ab.Members.create(make, keys(4), shared=lambda path: "head" in path)


def test_members_pass_through_optax_and_pickle():
    members = ab.Members([{"w": jnp.ones(2)}, {"w": jnp.ones(3)}])
    optimizer = optax.sgd(0.5)
    updates, _ = optimizer.update(members, optimizer.init(members))
    assert optax.apply_updates(members, updates)[1]["w"].tolist() == [0.5] * 3
    assert_close(pickle.loads(pickle.dumps(members)), members)


def test_program_size_follows_kinds_not_members():
    def size(count):
        members = ab.Members([mlp(0), mlp(0, depth=2)] * count)
        return len(equations(lambda m: m(jnp.ones(3)), members))

    assert size(16) == size(64)


def test_a_slice_of_a_subclass_is_a_pytree():
    class Team(ab.Members):
        pass

    assert jax.jit(lambda members: members[1])(Team([np.ones(1), np.zeros(1)])[::-1]).item() == 1


@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.lists(st.integers(1, 3), max_size=3))
def test_adding_members_is_adding_lists(left, right):
    items = [{"w": np.full(size, i, np.float32)} for i, size in enumerate(left + right)]
    first, rest = ab.Members(items[: len(left)]), items[len(left) :]
    assert_close(first + rest, ab.Members(items), 0)
    assert_close(list(first + ab.Members(items)), items[: len(left)] + items, 0)


def test_added_members_must_share_the_same_arrays():
    def members(base):
        return ab.Members([{"base": base, "w": jnp.ones(1)}], shared=lambda path: "base" in path)

    assert jax.tree.leaves(members(jnp.ones(2)) + members(jnp.ones(2)))[0].shape == (2,)
    with pytest.raises(ValueError, match="the two sides"):
        members(jnp.ones(2)) + members(jnp.zeros(2))


@pytest.mark.parametrize("take", [ab.Members.take, jax.jit(ab.Members.take)])
def test_take_picks_as_a_list_does(take):
    items = [{"w": normal(i, 2), "key": key, "s": jnp.ones(1)} for i, key in enumerate(keys(4))]
    members = ab.Members(items, shared=lambda path: "'s'" in path)
    assert_close(list(take(members, jnp.array([2, -1, 2]))), [items[2], items[3], items[2]], 0)
    assert_close(take(members, 1), items[1], 0)
    assert jax.tree.structure(take(members, [3, 2, 1, 0])) == jax.tree.structure(members)


def test_a_gradient_reaches_the_members_that_were_taken():
    def total(members, indices):
        return ab.map(jnp.sum, members.take(indices), out_axes="sum")

    gradient = jax.jit(jax.grad(total))(ab.Members([jnp.ones(1)] * 3), jnp.array([2, 0, 2]))
    assert [g.item() for g in gradient] == [1, 0, 2]


def test_traced_indices_that_cannot_be_taken():
    take, members = jax.jit(ab.Members.take), ab.Members([jnp.ones(1)] * 2)
    assert np.isnan(take(members, 2)).all()
    with pytest.raises(TypeError, match=r"`indices`.*bool"):
        take(members, jnp.array([True, False]))
    with pytest.raises(ValueError, match="2 kinds"):
        take(members + [jnp.ones(2)], 0)  # noqa: RUF005


def test_from_stacked_takes_what_vmap_makes():
    def make(key):
        return eqx.nn.MLP(2, 1, 3, 1, key=key)

    stacked = eqx.filter_vmap(make)(keys(3))
    assert_close(ab.Members.from_stacked(stacked), ab.Members(map(make, keys(3))))
    with pytest.raises(ValueError, match=r"tree\['b'\]"):
        ab.Members.from_stacked({"a": jnp.ones(2), "b": jnp.ones(3)})
