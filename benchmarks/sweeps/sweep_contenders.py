"""A sweep of MLPs on digits. Its arguments are `WHO DATA CONFIGS SEED EPOCHS`.

Each function imports only its own library, since the whole process is timed. All train with AdamW
on shuffled batches, take the validation loss after each epoch, and print the best last one.
"""

import json
import sys

import numpy as np

BATCH = 64


def draw_configs(count, seed):
    generator = np.random.default_rng(seed)

    def log_uniform(low, high):
        return float(np.exp(generator.uniform(np.log(low), np.log(high))))

    return [
        {
            "depth": int(generator.integers(1, 4)),
            "width": round(log_uniform(16, 256)),
            "dropout": float(generator.uniform(0, 0.5)),
            "learning_rate": log_uniform(3e-4, 1e-2),
            "weight_decay": log_uniform(1e-5, 1e-1),
        }
        for _ in range(count)
    ]


def abreast(configs, epochs, data, pack=True):
    import optax

    import abreast as ab
    from abreast import nn

    def make(seed, config):
        hidden = [
            [nn.Dense(config["width"]), nn.Relu(), nn.Dropout(config["dropout"])]
            for _ in range(config["depth"])
        ]
        return nn.Serial(hidden, nn.Dense(10)).init(data["x"][:BATCH], seed)

    def loss(model, batch, key):
        logits, _ = model.apply(batch[0], key, training=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def validation_loss(model, batch, key):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()

    run = ab.fit(
        [make(seed, config) for seed, config in enumerate(configs)],
        loss,
        optax.adamw,
        (data["x"], data["y"]),
        epochs=epochs,
        batch_size=BATCH,
        hyper={name: [c[name] for c in configs] for name in ("learning_rate", "weight_decay")},
        validation=(data["held_out"], data["answers"]),
        validation_loss=validation_loss,
        progress=False,
        pack=pack,
    )
    return {"loss": float(run.scores.min()), "programs": run.plan.programs}


def unpacked(configs, epochs, data):
    return abreast(configs, epochs, data, pack=False)


def pytorch(configs, epochs, data):
    import torch
    from torch import nn

    torch.set_num_threads(1)
    x, y, held_out, answers = (torch.tensor(data[n]) for n in ("x", "y", "held_out", "answers"))
    y, answers, losses = y.long(), answers.long(), []
    for config in configs:
        layers, features = [], x.shape[1]
        for _ in range(config["depth"]):
            layers += [
                nn.Linear(features, config["width"]),
                nn.ReLU(),
                nn.Dropout(config["dropout"]),
            ]
            features = config["width"]
        net = nn.Sequential(*layers, nn.Linear(features, 10))
        optimizer = torch.optim.AdamW(
            net.parameters(),
            config["learning_rate"],
            weight_decay=config["weight_decay"],
            fused=True,
        )
        for _ in range(epochs):
            net.train()
            for rows in torch.randperm(len(x)).split(BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
                optimizer.step()
            with torch.no_grad():
                score = nn.functional.cross_entropy(net.eval()(held_out), answers).item()
        losses.append(score)
    return {"loss": min(losses)}


def pytorch_half(half):
    """Every other config in order of size, so that two processes have equal work."""

    def train(configs, epochs, data):
        by_size = sorted(configs, key=lambda config: (config["depth"], config["width"]))
        return pytorch(by_size[half::2], epochs, data)

    return train


pytorch_0, pytorch_1 = pytorch_half(0), pytorch_half(1)

if __name__ == "__main__":
    who, path, count, seed, epochs = sys.argv[1:]
    configs = draw_configs(int(count), int(seed))
    print(json.dumps(globals()[who](configs, int(epochs), dict(np.load(path)))))
