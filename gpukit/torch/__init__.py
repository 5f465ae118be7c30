"""gpukit's operations as PyTorch functions with autograd, and a drop-in for pytorch-crf."""

from gpukit.torch.crf import CRF
from gpukit.torch.functions import layer_norm, log_softmax, lstm, maxout, softmax

__all__ = ["CRF", "layer_norm", "log_softmax", "lstm", "maxout", "softmax"]
