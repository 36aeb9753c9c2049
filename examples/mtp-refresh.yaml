# Only the multi-token prediction head of the 27B, on one GPU, so that it drafts well for your model.
#   trainer-compiler train --config examples/mtp-refresh.yaml --data chats.jsonl
model: Qwen/Qwen3.8-27B  # or a fine-tuned model's folder, such as a merged adapter's
data: chats.jsonl        # best of all, that model's own answers
output_dir: out/mtp
gpus: 1xH100
seq_len: 16384

train_mtp: true
train_only: mtp          # without this line, the whole model is trained beside the head

learning_rate: 1e-4
num_train_epochs: 1

eval_fraction: 0.01
eval_on_start: true      # eval_mtp_accuracy at step 0 is that of the old head
evals_per_epoch: 4
resume: true
