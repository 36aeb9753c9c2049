"""Decides where and when: costs, what to keep, streams and events, and offsets in the arena."""
