"""NNX's `eval`, `view` and `reseed` treat a `Members` inside a module as they treat a list."""

import copy
import gc
import pickle
import weakref

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import abreast as ab
from tests.helpers import assert_close, normal

X = normal(0, 5, 2)


class Critic(nnx.Module):
    def __init__(self, seed, rate=0.5):
        rngs = nnx.Rngs(params=seed, dropout=seed + 100)
        self.linear, self.norm = nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


class Agent(nnx.Module):
    def __init__(self, critics):
        self.critics = critics

    def __call__(self, x):
        return [critic(x) for critic in nnx.clone(self).critics]


def agent_of(container, seed=0):
    """Its second critic is of another kind, so the members' order is not that of the arrays."""
    return Agent(container([Critic(seed), Critic(seed + 1, 0.25), Critic(seed + 2)]))


def eval_then_train(agent):
    agent.eval()
    agent.train()


CHANGES = {
    "eval": lambda agent: agent.eval(),
    "train": eval_then_train,
    "filter": lambda agent: agent.set_attributes(nnx.Dropout, deterministic=True),
    "rate": lambda agent: agent.set_attributes(rate=0.1),
    "view": lambda agent: nnx.view(agent, deterministic=True, use_running_average=True),
    "view of some": lambda agent: nnx.view(agent, only=nnx.BatchNorm, use_running_average=True),
    "with_attributes": lambda agent: nnx.with_attributes(agent, deterministic=True),
    "reseed": lambda agent: nnx.reseed(agent, dropout=7),
    "reseed of another stream": lambda agent: nnx.reseed(agent, noise=7),
    "in jit": nnx.jit(lambda agent: agent.eval()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_members_as_it_reaches_a_list(name):
    def outputs(container):
        agent = agent_of(container)
        view = CHANGES[name](agent)
        return agent(X), view and view(X)

    assert_close(outputs(ab.Members), outputs(nnx.List))


@pytest.mark.parametrize("name", ["eval", "reseed"])
def test_and_members_of_members(name):
    def outputs(container):
        league = Agent(container([agent_of(container), agent_of(container, 5)]))
        CHANGES[name](league)
        return league(X)

    assert_close(outputs(ab.Members), outputs(nnx.List))


def test_forked_streams_are_those_of_a_list():
    def outputs(container):
        agent = agent_of(container)
        with nnx.fork_rngs(agent):
            forked = agent(X)
        return forked, agent(X)

    assert_close(outputs(ab.Members), outputs(nnx.List))


def test_kinds_that_become_alike_still_map_and_train():
    critics = [Critic(0), Critic(1)]
    critics[1].eval()
    agent = Agent(ab.Members(critics))
    optimizer = nnx.Optimizer(agent, optax.sgd(0.1), wrt=nnx.Param)
    agent.eval()
    optimizer.update(agent, nnx.grad(lambda agent: agent.critics(X).sum())(agent))
    for critic, trained in zip(critics, agent.critics, strict=True):
        critic.eval()
        gradient = nnx.grad(lambda critic: critic(X).sum())(critic)
        nnx.Optimizer(critic, optax.sgd(0.1), wrt=nnx.Param).update(critic, gradient)
        assert_close(trained(X), critic(X))


def test_agents_that_are_members_switch_inside_a_map():
    def scores(agent):
        agent.eval()
        return agent.critics(X), agent

    lists = [agent_of(nnx.List, seed) for seed in (0, 5)]
    for agent in lists:
        agent.eval()
    found, _ = ab.map(scores, ab.Members([agent_of(ab.Members, seed) for seed in (0, 5)]))
    assert_close(found, np.array([agent(X) for agent in lists]))


def test_a_walk_finds_the_stacked_variables():
    def decay(agent):
        found = (x for _, x in nnx.iter_modules(agent) if isinstance(x, nnx.Linear))
        return sum((linear.kernel[...] ** 2).sum() for linear in found)

    assert_close(decay(agent_of(ab.Members)), decay(agent_of(nnx.List)))


def test_what_cannot_be_done_to_stacked_arrays_is_refused():
    agent = agent_of(ab.Members)
    with pytest.raises(TypeError, match=r"add, remove or replace arrays.*ab\.map"):
        agent.set_attributes(nnx.Linear, bias=None)
    with pytest.raises(TypeError, match=r"split a random stream.*`only`"):
        nnx.split_rngs(agent, splits=2)
    nnx.split_rngs(agent, splits=2, only="noise")


def test_a_graphdef_neither_tells_agents_apart_nor_holds_their_arrays():
    agent = Agent(ab.Members([np.ones(2), np.ones(2)]))
    graph, state = nnx.split(agent)
    assert graph == nnx.graphdef(copy.deepcopy(agent))
    assert pickle.loads(pickle.dumps(agent)).critics[1].tolist() == [1, 1]
    members = weakref.ref(agent.critics)
    del agent
    gc.collect()
    assert members() is None
    assert jax.tree.structure(nnx.merge(graph, state)).num_leaves == 1


def test_a_summary_and_a_capture_still_work():
    agent = agent_of(ab.Members)
    agent.eval()
    assert "Agent" in repr(agent) and not nnx.find_duplicates(agent)
    assert_close(nnx.capture(agent, nnx.Intermediate)(X)[0], agent(X))
