"""The operations: each checks its arguments, plans a launch and picks a variant."""
