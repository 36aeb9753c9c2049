"""Training checkpoints: their format, writing them behind the training, and finding the newest whole one."""
