"""Each operation checks its arguments, picks a variant, and plans its launches."""
