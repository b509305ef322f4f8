"""`Members` inside other libraries' modules, copies and checkpoints."""

import copy
import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import abreast as ab
from abreast import nn
from tests.helpers import assert_close, keys, normal

X = normal(0, 5, 2)


def nnx_critic(seed, width=3):
    rngs = nnx.Rngs(seed)
    norm = nnx.BatchNorm(width, use_running_average=True, rngs=rngs)
    return nnx.Sequential(nnx.Linear(2, width, rngs=rngs), norm, nnx.Linear(width, 1, rngs=rngs))


class Agent(nnx.Module):
    def __init__(self, critics):
        self.actor, self.critics = nnx.Linear(2, 2, rngs=nnx.Rngs(9)), critics

    def __call__(self):
        action = self.actor(X)
        if isinstance(self.critics, ab.Members):
            return self.critics(action)
        return jnp.stack([critic(action) for critic in self.critics])


def trained(agent, jit):
    def step(agent, optimizer):
        optimizer.update(agent, nnx.grad(lambda agent: jnp.mean((agent() - 1) ** 2))(agent))

    optimizer, step = nnx.Optimizer(agent, optax.adamw(0.1), wrt=nnx.Param), jit(step)
    for _ in range(2):
        step(agent, optimizer)
    return agent()


@pytest.mark.parametrize("jit", [nnx.jit, lambda step: step])
def test_critics_train_inside_an_nnx_module_as_a_list_does(jit):
    def critics():
        return [nnx_critic(0), nnx_critic(1, width=4), nnx_critic(2)]

    ours, theirs = Agent(ab.Members(critics())), Agent(nnx.List(critics()))
    assert_close(trained(ours, jit), trained(theirs, jit))
    assert len(jax.tree.leaves(nnx.state(ours, nnx.BatchStat))) == 4


def test_so_do_members_of_any_other_sort_but_not_their_state():
    layer = nn.Serial(nn.BatchNorm(), nn.Dense(1))
    start = ab.Members.create(lambda key: layer.init(X, key), keys(2))
    agent = Agent(nnx.data(copy.copy(start)))
    trained(agent, nnx.jit)
    assert_close(agent.critics[0].state, start[0].state, 0)
    assert all((agent.critics[0].weights[p] != w).all() for p, w in start[0].weights.items())


def test_an_agent_may_be_built_under_vmap_or_first_opened_under_jit():
    def make(key):
        critics = ab.Members.create(lambda key: nnx_critic(key), jax.random.split(key, 2))
        return Agent(critics)

    outputs = jax.vmap(lambda key: nnx.value_and_grad(lambda a: a().sum())(make(key))[0])(keys(2))
    assert_close(outputs, jnp.stack([make(key)().sum() for key in keys(2)]))
    agent = make(keys(1)[0])
    jax.jit(lambda: nnx.state(agent))()
    assert_close(nnx.jit(Agent.__call__)(agent), agent())


def test_nnx_finds_the_streams_of_members_by_their_tag():
    agent = Agent(ab.Members(nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=i)) for i in range(2)))
    assert [x.shape for x in jax.tree.leaves(nnx.state(agent, "dropout"))] == [(2,), (2,)]


def test_agents_that_hold_members_are_members_themselves(tmp_path):
    agents = [Agent(ab.Members([nnx_critic(i), nnx_critic(i + 5)])) for i in range(2)]
    assert_close(ab.Members(agents)(), jnp.stack([agent() for agent in agents]))
    weights, _ = ab.partition(agents[0])
    assert len(jax.tree.leaves(weights)) == len(jax.tree.leaves(nnx.state(agents[0], nnx.Param)))
    ab.save(tmp_path / "agent", agents[0])
    assert_close(ab.load(tmp_path / "agent", agents[1])(), agents[0]())


@pytest.mark.slow
def test_nnx_may_be_imported_after_the_members_were_made():
    script = """
import abreast as ab, numpy as np
members = ab.Members([np.ones(2)])
from flax import nnx
class Agent(nnx.Module):
    def __init__(self):
        self.critics = nnx.data(members)
assert len(nnx.state(Agent(), nnx.Param)) == 1
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_critics_train_inside_an_equinox_module_as_a_list_does():
    class Holder(eqx.Module):
        critics: object

    @eqx.filter_jit
    def step(holder, values):
        gradient = eqx.filter_grad(lambda h: jnp.sum(values(h.critics) ** 2))(holder)
        return eqx.apply_updates(holder, jax.tree.map(lambda g: -0.1 * g, gradient)).critics

    critics = [eqx.nn.MLP(2, 1, 3, 1, key=key) for key in keys(2)]
    ours = step(Holder(ab.Members(critics)), lambda members: members(X[0]))
    theirs = step(Holder(critics), lambda listed: jnp.stack([critic(X[0]) for critic in listed]))
    assert_close(ours(X[1]), jnp.stack([critic(X[1]) for critic in theirs]))


def test_a_recurrent_nnx_member_draws_a_key_that_it_does_not_use():
    nets = [nnx.RNN(nnx.LSTMCell(2, 2, rngs=nnx.Rngs(seed))) for seed in range(2)]
    assert_close(ab.Members(nets)(X[None]), jnp.stack([net(X[None]) for net in nets]))


@pytest.mark.parametrize("without_jit", [False, True])
def test_a_draw_that_would_repeat_is_still_refused(without_jit):
    with jax.disable_jit(without_jit), pytest.raises(ValueError, match=r"count.* in place"):
        ab.Members([nnx.Dropout(0.5, rngs=nnx.Rngs(seed)) for seed in range(2)])(X)


CALLABLES = {
    "nnx": lambda: ab.Members([nnx_critic(0), nnx_critic(1, width=4)]),
    "layers": lambda: ab.Members(nn.Serial(nn.Dense(n), nn.Dense(1)).init(X, n) for n in (2, 3, 2)),
    "equinox": lambda: ab.Members(eqx.nn.Linear(5, 1, False, key=key) for key in keys(2)),
}


@pytest.mark.parametrize("name", CALLABLES)
def test_a_deep_copy_is_of_the_same_kinds(name):
    members = CALLABLES[name]()
    expected, copied = members(X), copy.deepcopy(members)
    assert jax.tree.structure(copied) == jax.tree.structure(members)
    assert_close(copied(X), expected, 0)


@pytest.mark.parametrize("name", CALLABLES)
def test_a_pickle_is_of_the_same_kinds(name):
    members = CALLABLES[name]()
    expected, copied = members(X), pickle.loads(pickle.dumps(members))
    assert jax.tree.structure(copied) == jax.tree.structure(members)
    assert_close(copied(X), expected, 0)


def test_a_copy_of_an_agent_trains_apart():
    agent = Agent(ab.Members([nnx_critic(0), nnx_critic(1)]))
    before, target = agent(), copy.deepcopy(agent)
    trained(agent, lambda step: step)
    assert_close(target(), before, 0)


@pytest.mark.parametrize("make", [*CALLABLES.values(), lambda: ab.Members([np.ones(2), X])])
def test_orbax_saves_and_restores_members(make, tmp_path):
    members = make()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", members)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", jax.tree.map(jnp.zeros_like, members))
    assert_close(restored, members, 0)
