"""`check`: whether this package, this machine and their collectives are fit to train."""
