"""Measurements on a GPU. They share the tests' harness, so they run from a checkout."""
