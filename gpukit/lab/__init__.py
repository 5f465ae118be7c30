"""``Experiment``, and all that runs a notebook: in JupyterLab, through papermill, or in a sweep."""
