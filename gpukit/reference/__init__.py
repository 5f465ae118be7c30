"""The operations in float64 NumPy, written to be read. They use nothing else of gpukit's."""

from .crf import crf_backward, crf_decode, crf_loss
from .layernorm import layernorm, layernorm_backward
from .lstm import lstm, lstm_backward
from .maxout import maxout, maxout_backward
from .softmax import softmax, softmax_backward
