from . import figures as figures, peers as peers, reference as reference
from .check.matching import matches as matches
from .check.trial import Trial as Trial
from .device.arrays import empty as empty, no_transfers as no_transfers, to_device as to_device
from .device.graph import Graph as Graph
from .device.kernel import Kernel as Kernel
from .device.module import Module as Module
from .device.ownership import stream as stream
from .device.watch import span as span
from .errors import (
    CompileError as CompileError,
    DeviceError as DeviceError,
    GpukitError as GpukitError,
    NoGPUError as NoGPUError,
    OutOfMemoryError as OutOfMemoryError,
    TransferError as TransferError,
    UnavailableError as UnavailableError,
)
from .lab.experiment import Experiment as Experiment
from .measure.inputs import random as random
from .measure.race import bench as bench, race as race
from .measure.tools.counters import counters as counters
from .measure.tools.profiler import profile as profile
from .measure.tools.tuner import tune as tune
from .ops.crf import crf_backward as crf_backward, crf_decode as crf_decode, crf_loss as crf_loss
from .ops.layernorm import layernorm as layernorm, layernorm_backward as layernorm_backward
from .ops.lstm import lstm as lstm, lstm_backward as lstm_backward
from .ops.matmul import matmul as matmul
from .ops.maxout import maxout as maxout, maxout_backward as maxout_backward
from .ops.softmax import softmax as softmax, softmax_backward as softmax_backward
from .results.statistics import Estimate as Estimate
from .results.stored import load as load
from .results.timing import NotMeasured as NotMeasured
from .review.isolated import isolated as isolated
from .review.revisions import revision as revision
