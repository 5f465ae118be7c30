"""The atlas's cases, and for each operation the trial that sets it beside the peers."""
