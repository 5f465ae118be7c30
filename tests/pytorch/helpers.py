"""On a GPU's tensors where there is one. Under the emulator, CPU tensors stand in for them."""

import pytest

from gpukit.device.current import emulator_requested

torch = pytest.importorskip("torch")
ours = pytest.importorskip("gpukit.torch")
DEVICE = "cpu" if emulator_requested() else "cuda"
if DEVICE == "cuda" and not torch.cuda.is_available():
    pytest.skip("PyTorch has no GPU", allow_module_level=True)


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(s, dtype=torch.float64, device=DEVICE, requires_grad=True) for s in shapes]
