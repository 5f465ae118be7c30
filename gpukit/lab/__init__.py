"""``Experiment``, with its sweeps and claims. Begin with ``experiment.py``."""
