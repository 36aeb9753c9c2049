# LoRA on a 27B model with one 24 GB GPU and 48 GB of host memory. The base is not quantised: what the GPU
# cannot hold of it is streamed from the host, which takes no flag.
#   trainer-compiler train --config examples/one-card.yaml --data chats.jsonl
model: Qwen/Qwen3.8-27B
data: chats.jsonl        # one {"messages": [...]} a line
output_dir: out/one-card
gpus: 1xRTX4090          # leave this out to take the GPU of the machine
seq_len: 4096            # long enough for the GPU's work to hide most of the streaming

lora_r: 32
learning_rate: 2e-4
num_train_epochs: 2

eval_fraction: 0.05
resume: true
