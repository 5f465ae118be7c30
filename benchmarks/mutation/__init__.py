"""The kernels that ``mutants.py`` breaks, how each is called, and the rules that break them."""
