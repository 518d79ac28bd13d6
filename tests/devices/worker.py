"""One of two processes that train a table between them: `worker ADDRESS FOLDER NUMBER`."""

import functools
import sys

import jax
import numpy as np
from jax.sharding import AxisType
from jaxlib import _jax

import jaxonehot as joh
from tests.devices.programs import example_loss, training_step
from tests.devices.training import RATE, train


def join(address, number):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # Gloo would listen on the address of the machine's name, and JAX has no setting for that.
    on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = on_loopback
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=2,
        process_id=number,
        cluster_detection_method="deactivate",
    )


def main(address, folder, number):
    join(address, int(number))
    tx = joh.rowwise_adagrad(RATE)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("x",), (kind,))
        step = training_step(tx, joh.data_parallel(example_loss, mesh))
        table = train(step, tx, mesh, 16, ["table", "batch"])["table"]
        blocks = [shard.data for shard in table.addressable_shards]
        np.save(f"{folder}/{kind.name}{number}.npy", np.concatenate(blocks))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
