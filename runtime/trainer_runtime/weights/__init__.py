"""A model's tensors on their way from Hugging Face files or a seed into ranks' shards, and back to files."""
