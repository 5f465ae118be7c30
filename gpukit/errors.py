"""The errors that gpukit raises beyond ``TypeError`` and ``ValueError``."""


class GpukitError(Exception):
    """An expected failure whose message says what to do."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the frames, which would only bury the message."""
        return f"{type(self).__name__}: {self}".splitlines()


class NoGPUError(GpukitError, RuntimeError):
    """There is no GPU, or a part of the software that drives it is missing."""


class CompileError(GpukitError, RuntimeError):
    """A kernel did not compile. The message points at the file and line."""


class DeviceError(GpukitError, RuntimeError):
    """The device refused a launch, or a kernel faulted."""


class DeviceFault(DeviceError):
    """A kernel faulted on the GPU, which this process can then no longer use."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause} CUDA cannot recover: restart Python, or the notebook's kernel."


class OutOfMemoryError(GpukitError, MemoryError):
    """An array does not fit on the device."""


class UnavailableError(GpukitError, RuntimeError):
    """A variant or peer cannot run here: its library is missing or does not take this input."""


class TransferError(GpukitError, RuntimeError):
    """Something would have crossed between host and device inside ``no_transfers()``."""


class RecordError(GpukitError, ValueError):
    """A record cannot be read, or does not hold what was asked of it."""


class UsageError(GpukitError, ValueError):
    """A notebook, parameter or flag was given wrongly."""
