"""This holds ``Experiment``, and all that runs a notebook in JupyterLab, papermill or a sweep."""
