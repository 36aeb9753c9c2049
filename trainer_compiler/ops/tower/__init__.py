"""The operators that images need: those of a frozen vision tower, and those that place its results."""
