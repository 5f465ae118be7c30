"""Running notebooks from the command line: papermill, sweeps, compute-sanitizer and JupyterLab."""
