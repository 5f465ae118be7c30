"""Layer normalisation over the trailing axes."""
