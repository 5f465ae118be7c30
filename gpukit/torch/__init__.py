"""gpukit's operations as PyTorch functions, and layers that replace PyTorch's and pytorch-crf's.

Under autocast, softmax and layer norm run in float32, the LSTM in autocast's dtype, and the CRF in
float32 or float64. Under vmap, softmax is one call, as is layer norm's forward with shared weights.
The rest make a call for each example.
"""

from gpukit.torch.bridge import refuse_torchscript
from gpukit.torch.crf import CRF
from gpukit.torch.functions import LayerNorm, layer_norm, log_softmax, maxout, softmax
from gpukit.torch.rnn import LSTM, lstm

__all__ = ["CRF", "LSTM", "LayerNorm", "layer_norm", "log_softmax", "lstm", "maxout", "softmax"]

for _name in __all__:  # torch.jit.script calls this before it reads any source.
    globals()[_name].__prepare_scriptable__ = refuse_torchscript
