"""Runs the layers' large matmuls in fp8. docs/fp8.md has the recipe."""
