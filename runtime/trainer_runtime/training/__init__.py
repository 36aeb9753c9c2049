"""The `train` and `eval` commands: their options, the loop over updates, and what a run reports."""
