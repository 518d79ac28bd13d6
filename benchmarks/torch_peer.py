"""PyTorch as a peer. It runs on the kind of device that JAX has, or is left out."""

import functools

import jax
import numpy as np

from benchmarks.timing import loading_openmp

try:
    with loading_openmp():
        import torch
except ModuleNotFoundError:
    torch = None


@functools.cache
def device() -> str:
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


@functools.cache
def has_torch() -> bool:
    """Whether PyTorch can take part. If not, this says why, once."""
    if torch is None:
        print("PyTorch is left out, since it is not installed.")
        return False
    if device() == "cuda" and not torch.cuda.is_available():
        print("PyTorch is left out, since it cannot use the GPU.")
        return False
    torch.sparse.check_sparse_tensor_invariants.disable()
    return True


def tensor(array: np.ndarray) -> "torch.Tensor":
    """A copy of `array` on the device."""
    return torch.tensor(array, device=device())


class TorchQueue:
    def wait(self) -> None:
        if device() == "cuda":
            torch.cuda.synchronize()
