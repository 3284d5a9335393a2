"""Train one HMM in two processes, each holding half of the sequences. Run it without arguments to start both.

Across machines, run `work` once on each, with the first machine's address. JAX's coordinator and its CPU
collectives are not authenticated, so do that on a trusted network only.
"""

import socket
import subprocess
import sys

import jax
import numpy as np

import jhmm

START = ([0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]])


def local_sequences(process: int) -> list[np.ndarray]:
    rng = np.random.default_rng(process)
    lengths = rng.integers(5, 20, 10 + 3 * process)
    return [np.repeat(3.0 * rng.integers(0, 2, length), 5) + rng.normal(size=5 * length) for length in lengths]


def work(address: str, process: int) -> None:
    # Without a bind address, the coordinator would listen on every interface.
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    data = jhmm.shard(local_sequences(process), jax.make_mesh((jax.device_count(),), ("devices",)))
    fit = jhmm.fit_em(jhmm.HMM(*START, jhmm.emissions.Normal([1.0, 2.0], [1.0, 1.0])), data)
    if process == 0:
        print(f"Log-likelihood on {jax.device_count()} devices: {fit.log_likelihood:.3f}")
    jax.distributed.shutdown()


def launch() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, address, str(process)]) for process in range(2)]
    sys.exit(max(abs(worker.wait()) for worker in workers))


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else launch()
