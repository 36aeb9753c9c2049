"""The PyTorch FSDP2 trainer that ours is measured against, for the qwen3_5 architecture."""
