"""Running notebooks through papermill, singly or in sweeps, and writing new ones."""
