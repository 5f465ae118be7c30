"""For each operation, the trial that sets its variants beside the peers."""
