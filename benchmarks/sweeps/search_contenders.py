"""A wide search on digits: `python -m benchmarks.sweeps.search_contenders WHO DATA`.

Each function imports only its own library, since the whole process is timed. All train every config
on five folds, stop by held-out accuracy, and print the best config's mean of that.
"""

import json
import sys

import numpy as np

CONFIGS, FOLDS, EPOCHS, PATIENCE = 48, 5, 20, 3


def draw_configs(count):
    generator = np.random.default_rng(0)

    def one_of(*values):
        return values[generator.integers(len(values))]

    def log_uniform(low, high):
        return float(np.exp(generator.uniform(np.log(low), np.log(high))))

    return [
        {
            "width": one_of(32, 64, 128),
            "depth": one_of(1, 2, 3),
            "activation": one_of("relu", "gelu", "tanh"),
            "dropout": float(generator.uniform(0, 0.5)),
            "learning_rate": log_uniform(3e-4, 3e-2),
            "weight_decay": log_uniform(1e-5, 1e-1),
            "batch_size": one_of(32, 64, 128),
            "smoothing": float(generator.uniform(0, 0.2)),
            "method": one_of("adamw", "sgd"),
        }
        for _ in range(count)
    ]


def draw_folds(examples):
    order = np.random.default_rng(0).permutation(examples)
    return [(np.setdiff1d(order, part), part) for part in np.array_split(order, FOLDS)]


def search(configs, x, y, **options):
    import jax
    import optax

    import abreast as ab
    from abreast import nn

    def make(key, *, width, depth, activation, dropout):
        layer = {"relu": nn.Relu, "gelu": nn.Gelu, "tanh": nn.Tanh}[activation]
        hidden = [[nn.Dense(width), layer(), nn.Dropout(dropout)] for _ in range(depth)]
        return nn.Serial(hidden, nn.Dense(10)).init(x[:1], key)

    def loss(model, batch, key, *, smoothing):
        logits, _ = model.apply(batch[0], key, training=True)
        targets = optax.smooth_labels(jax.nn.one_hot(batch[1], 10), smoothing)
        return optax.softmax_cross_entropy(logits, targets).mean()

    def optimizer(method, learning_rate, weight_decay):
        if method == "adamw":
            return optax.adamw(learning_rate, weight_decay=weight_decay)
        decay = optax.add_decayed_weights(weight_decay)
        return optax.chain(decay, optax.sgd(10 * learning_rate, momentum=0.9))

    return ab.search(
        make,
        loss,
        optimizer,
        (x, y),
        configs,
        predict=lambda model, batch: model(batch[0]),
        metrics={"accuracy": lambda logits, data: np.mean(logits.argmax(-1) == data[1])},
        monitor="accuracy",
        mode="max",
        progress=False,
        **options,
    )


def abreast(configs, x, y):
    found = search(configs, x, y, epochs=EPOCHS, folds=draw_folds(len(y)), patience=PATIENCE)
    epochs = int((~np.isnan(found.run.history["loss"])).sum())
    best = found.scores[found.ranking[0]]
    return {"accuracy": best, "epochs": epochs, "programs": found.run.plan.programs}


def pytorch(configs, x, y):
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, y, epochs = torch.tensor(x), torch.tensor(y).long(), 0

    def make(width, depth, activation, dropout, **_):
        layer = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}[activation]
        layers, features = [], x.shape[1]
        for _ in range(depth):
            layers += [nn.Linear(features, width), layer(), nn.Dropout(dropout)]
            features = width
        return nn.Sequential(*layers, nn.Linear(features, 10))

    def optimizer_of(net, method, learning_rate, weight_decay, **_):
        options = {"weight_decay": weight_decay, "fused": True}
        if method == "adamw":
            return torch.optim.AdamW(net.parameters(), learning_rate, **options)
        return torch.optim.SGD(net.parameters(), 10 * learning_rate, momentum=0.9, **options)

    def best_accuracy(config, training, held_out):
        nonlocal epochs
        net, training = make(**config), torch.tensor(training)
        optimizer, best, waited = optimizer_of(net, **config), -1, 0
        loss = nn.CrossEntropyLoss(label_smoothing=config["smoothing"])
        for _ in range(EPOCHS):
            net.train()
            for rows in training[torch.randperm(len(training))].split(config["batch_size"]):
                optimizer.zero_grad()
                loss(net(x[rows]), y[rows]).backward()
                optimizer.step()
            with torch.no_grad():
                accuracy = (net.eval()(x[held_out]).argmax(-1) == y[held_out]).float().mean().item()
            waited = 0 if accuracy > best else waited + 1
            epochs, best = epochs + 1, max(best, accuracy)
            if waited == PATIENCE:
                break
        return best

    folds = draw_folds(len(y))
    scores = [np.mean([best_accuracy(config, *fold) for fold in folds]) for config in configs]
    return {"accuracy": max(scores), "epochs": epochs}


def pytorch_half(half):
    """Every other config in order of cost, so that two processes have equal work."""

    def train(configs, x, y):
        by_cost = sorted(configs, key=lambda c: (c["batch_size"], c["depth"], c["width"]))
        return pytorch(by_cost[half::2], x, y)

    return train


pytorch_0, pytorch_1 = pytorch_half(0), pytorch_half(1)

if __name__ == "__main__":
    who, path = sys.argv[1:]
    print(json.dumps(globals()[who](draw_configs(CONFIGS), **np.load(path))))
