"""Other libraries as contenders. One that is not installed becomes a row that says so."""

from gpukit.measure.peers import compiled, eager, impatient, library, peer

__all__ = ["compiled", "eager", "impatient", "library", "peer"]
