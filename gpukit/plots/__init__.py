"""The figures are drawn here, from plain tables. This folder knows nothing of races or records."""
