"""One fit on several processes, with a checkpoint that the same command resumes from.

By default it starts two local processes on loopback. With --cluster, it is one process of a job
that JAX can detect, as under Slurm.
"""

import argparse
import socket
import subprocess
import sys

import jax
import numpy as np
import optax

import abreast as ab
from abreast import nn

HEARTBEAT_SECONDS = 20  # how long the others wait for a process that has died


def loss(model, batch, key):
    return ((model(batch[0])[:, 0] - batch[1]) ** 2).mean()


def train(arguments):
    """Every process makes the same call, with the same data."""
    x = np.random.default_rng(0).standard_normal((256, 4), np.float32)
    net, keys = (
        nn.Serial(nn.Dense(16), nn.Tanh(), nn.Dense(1)),
        jax.random.split(jax.random.key(0), 5),
    )

    def report(epoch):
        if jax.process_index() == 0:
            print(f"epoch {epoch.number}: {epoch.history['loss'][-1].mean():.4f}", flush=True)

    run = ab.fit(
        ab.Members.create(lambda key: net.init(x, key), keys),
        loss,
        optax.adam(0.01),
        (x, np.sin(x.sum(1))),
        epochs=arguments.epochs,
        batch_size=32,
        mesh=jax.sharding.Mesh(jax.devices(), "members"),
        checkpoint=arguments.checkpoint,
        callback=report,
        progress=False,
    )
    if jax.process_index() == 0:
        print("final losses", run.scores.tolist())


def launch(count):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *sys.argv, "--port", str(port), "--process"]
    children = [subprocess.Popen([*command, str(i)]) for i in range(count)]
    sys.exit(any([child.wait() for child in children]))  # noqa: C419  (waits for all)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoint", help="a folder that all processes can reach")
    parser.add_argument("--port", help=argparse.SUPPRESS)
    parser.add_argument("--process", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.cluster:
        jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
    elif arguments.process is not None:
        address = f"127.0.0.1:{arguments.port}"
        jax.distributed.initialize(
            address,
            arguments.processes,
            arguments.process,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=HEARTBEAT_SECONDS,
        )
    elif arguments.processes > 1:
        launch(arguments.processes)
    train(arguments)


if __name__ == "__main__":
    main()
