# Chats about photographs, with LoRA on one GPU. The vision tower stays frozen.
#   trainer-compiler train --config examples/photos-lora.yaml --data photos.jsonl
model: Qwen/Qwen3.5-9B
data: photos.jsonl       # one {"messages": [...], "images": ["scans/0001.jpg"]} a line, with <image> in a question
output_dir: out/photos-lora
gpus: 1xH100             # leave this out to take the GPUs of the machine

max_pixels: 1048576      # larger images are scaled down to 1,024 tokens

lora_r: 16
lora_alpha: 32
learning_rate: 2e-4
num_train_epochs: 2

eval_fraction: 0.05
evals_per_epoch: 4
resume: true             # the same command starts the run and goes on with it
