"""One ensemble trained on digits in each library. Its arguments are `WHO KIND DATA`.

Each function imports only its own library, since the whole process is timed. All train with Adam on
shuffled batches, and return the members' logits for the held-out images.
"""

import sys

import numpy as np

MEMBERS = {"mlp": 100, "convnet": 16}
EPOCHS, BATCH, RATE, HIDDEN, CHANNELS = 20, 64, 3e-3, 128, 16


def orders(members, examples):
    """For each step, the examples of each member."""
    generator = np.random.default_rng(0)
    for _ in range(EPOCHS):
        order = generator.permuted(np.tile(np.arange(examples), (members, 1)), axis=1)
        yield from np.split(order, examples // BATCH, axis=1)


def abreast(kind, x, y, held_out):
    import jax
    import optax

    import abreast as ab
    from abreast import nn

    body = [nn.Flatten(), nn.Dense(HIDDEN), nn.Relu()]
    if kind == "convnet":
        body = [nn.Conv(CHANNELS, 3), nn.Relu(), nn.Conv(CHANNELS, 3), nn.Relu(), nn.Flatten()]
    net, keys = nn.Serial(body, nn.Dense(10)), jax.random.split(jax.random.key(0), MEMBERS[kind])

    def loss(model, batch, key):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()

    members = ab.Members.create(lambda key: net.init(x, key), keys)
    run = ab.fit(
        members, loss, optax.adam(RATE), (x, y), epochs=EPOCHS, batch_size=BATCH, progress=False
    )
    return run.members(held_out)


def equinox(kind, x, y, held_out, one_at_a_time=False):
    import equinox as eqx
    import jax
    import optax

    x, held_out, optimizer = (
        x.transpose(0, 3, 1, 2),
        held_out.transpose(0, 3, 1, 2),
        optax.adam(RATE),
    )
    relu, flatten = eqx.nn.Lambda(jax.nn.relu), eqx.nn.Lambda(jax.numpy.ravel)

    def make(key):
        a, b, c = jax.random.split(key, 3)
        if kind == "mlp":
            return eqx.nn.Sequential([flatten, eqx.nn.MLP(64, 10, HIDDEN, 1, key=a)])
        first = eqx.nn.Conv2d(1, CHANNELS, 3, padding=1, key=a)
        second = eqx.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, key=b)
        return eqx.nn.Sequential(
            [first, relu, second, relu, flatten, eqx.nn.Linear(64 * CHANNELS, 10, key=c)]
        )

    def loss(net, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(net)(x), y).mean()

    def step(net, state, x, y):
        updates, state = optimizer.update(eqx.filter_grad(loss)(net, x, y), state)
        return eqx.apply_updates(net, updates), state

    def start(key):
        net = make(key)
        return net, optimizer.init(eqx.filter(net, eqx.is_array))

    def predict(net):
        return jax.vmap(net)(held_out)

    keys = jax.random.split(jax.random.key(0), MEMBERS[kind])
    if one_at_a_time:
        step, predict, logits = eqx.filter_jit(step), eqx.filter_jit(predict), []
        for key in keys:
            net, state = start(key)
            for (rows,) in orders(1, len(x)):
                net, state = step(net, state, x[rows], y[rows])
            logits.append(predict(net))
        return logits
    step, (nets, state) = eqx.filter_jit(eqx.filter_vmap(step)), eqx.filter_vmap(start)(keys)
    for rows in orders(len(keys), len(x)):
        nets, state = step(nets, state, x[rows], y[rows])
    return eqx.filter_jit(eqx.filter_vmap(predict))(nets)


def one_at_a_time(*args):
    return equinox(*args, one_at_a_time=True)


def nnx(kind, x, y, held_out):
    import jax
    import optax
    from flax import nnx

    def flatten(x):
        return x.reshape(len(x), -1)

    @nnx.vmap
    def start(key):
        rngs = nnx.Rngs(key)
        if kind == "mlp":
            body, width = [flatten, nnx.Linear(64, HIDDEN, rngs=rngs), nnx.relu], HIDDEN
        else:
            first, second = (nnx.Conv(n, CHANNELS, (3, 3), rngs=rngs) for n in (1, CHANNELS))
            body, width = [first, nnx.relu, second, nnx.relu, flatten], 64 * CHANNELS
        net = nnx.Sequential(*body, nnx.Linear(width, 10, rngs=rngs))
        return net, nnx.Optimizer(net, optax.adam(RATE), wrt=nnx.Param)

    def loss(net, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(net(x), y).mean()

    @nnx.jit
    @nnx.vmap
    def step(net, optimizer, x, y):
        optimizer.update(net, nnx.grad(loss)(net, x, y))

    nets, optimizers = start(jax.random.split(jax.random.key(0), MEMBERS[kind]))
    for rows in orders(MEMBERS[kind], len(x)):
        step(nets, optimizers, x[rows], y[rows])
    return nnx.jit(nnx.vmap(lambda net: net(held_out)))(nets)


def torch_func(kind, x, y, held_out):
    import torch
    from torch import func, nn

    def make():
        if kind == "mlp":
            return nn.Sequential(
                nn.Flatten(), nn.Linear(64, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 10)
            )
        first, second = (nn.Conv2d(n, CHANNELS, 3, padding=1) for n in (1, CHANNELS))
        return nn.Sequential(
            first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(64 * CHANNELS, 10)
        )

    x, held_out = (torch.tensor(a).permute(0, 3, 1, 2) for a in (x, held_out))
    y, base = torch.tensor(y), make().to("meta")
    weights, _ = func.stack_module_state([make() for _ in range(MEMBERS[kind])])
    optimizer = torch.optim.Adam(weights.values(), RATE)

    def predict(weights, x):
        return func.functional_call(base, weights, (x,))

    def loss(weights, x, y):
        return nn.functional.cross_entropy(predict(weights, x), y)

    for rows in map(torch.tensor, orders(MEMBERS[kind], len(x))):
        optimizer.zero_grad()
        func.vmap(loss)(weights, x[rows], y[rows]).sum().backward()
        optimizer.step()
    return func.vmap(predict, (0, None))(weights, held_out).detach()


if __name__ == "__main__":
    who, kind, path = sys.argv[1:]
    data = np.load(path)
    logits = np.asarray(globals()[who](kind, data["x"], data["y"], data["held_out"]))
    print(np.mean(logits.mean(0).argmax(-1) == data["answers"]))
