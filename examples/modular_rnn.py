"""A recurrent network of LSTM modules that attend to each other at every step.

The task is to recall, at each step, the symbol seen three steps before.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import abreast as ab
from abreast import nn

SYMBOLS, DELAY = 6, 3


class ModularRNN(nn.Layer):
    modules: int
    width: int

    def forward(self, scope, xs):
        cells = nn.Ensemble(nn.LSTMCell(self.width), self.modules, in_axis=(None, 0))
        exchange = nn.Residual(nn.Attention(self.width, num_heads=2))

        def step(scope, carry, x):
            h, (_, c) = scope.run(cells, (x, carry))  # (modules, batch, width)
            h = scope.run(exchange, h.swapaxes(0, 1))  # the modules are the tokens
            return (h.swapaxes(0, 1), c), h.reshape(len(x), -1)

        zeros = jnp.zeros((self.modules, len(xs), self.width))
        return nn.scan(scope, step, (zeros, zeros), xs.swapaxes(0, 1))[1].swapaxes(0, 1)


def loss(model, symbols, key):
    logits, targets = model(symbols)[:, DELAY:], symbols[:, :-DELAY]
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    train, test = np.random.default_rng(0).integers(0, SYMBOLS, (2, 512, 12))
    net = nn.Serial(nn.Embedding(SYMBOLS, 16), ModularRNN(arguments.modules, 16), nn.Dense(SYMBOLS))
    run = ab.fit(
        [net.init(train)], loss, optax.adam(0.01), train, epochs=arguments.epochs, batch_size=32
    )
    guesses = jax.jit(run.members[0])(test).argmax(-1)
    print(f"recall {np.mean(guesses[:, DELAY:] == test[:, :-DELAY]):.3f}")


if __name__ == "__main__":
    main()
