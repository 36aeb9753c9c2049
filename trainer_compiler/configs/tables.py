"""Every key of TRL and Axolotl that does not become a flag, by its whole name, with its verdict.

A key that is neither here nor mapped by another module of this package is refused as unknown.
"""

from trainer_compiler.configs.translation import DIFFERENT, IDLE, NEEDLESS, REFUSED, UNSUPPORTED, Rule

_MEMORY = "The plan decides how memory is saved."
SHARDING = "The plan shards the model, and the runtime starts the ranks."
_KERNELS = "The compiler writes the kernels."
_PRECISION = "GPUs compute in bf16 here, with fp32 master weights."
_ANY_LENGTH = "Documents are shuffled without regard to their length."
_APART = "The documents of a row never see each other."
_LOADING = "The runtime loads the model and the data, and runs no code of theirs."
PADDING = "Documents are packed into rows of one length."
_EVALUATION = "Evaluation takes a row at a time, and keeps only sums."
LOGS = "metrics.jsonl has every update."
_SAVING = "Checkpoints are whole, in safetensors, and a signal saves one."
OTHER_LOGGERS = "Only tensorboard and wandb get the metrics."
_NO_UPLOAD = "Nothing is uploaded. `hf upload REPOSITORY OUTPUT_DIR/final` does that."
_PLAIN_LOSS = "The loss is the plain cross-entropy here."
_NO_NOISE = "No noise is added to the embeddings here."
_ONLY_ADAMW = "The optimizer is AdamW, with adam_beta1, adam_beta2 and adam_epsilon."
UNQUANTISED_BASE = (
    "The run trains over the unquantised base. What does not fit the GPU is streamed from host memory."
)
_OWN_FOLDER = "The model is as its own files say. Edit a copy of its folder, and name that."
_REVISION = "Fetch that revision with `hf download --revision`, and name its folder as the model."
_PLAIN_DPO = "DPO has its plain loss here. Remove the key to train with it."
_REFERENCE = "The reference is always scored once, before the first update."
_SYSTEM_MESSAGE = "Put the message in the records, or in a copy of the chat template."

# What both take from transformers' TrainingArguments.
SHARED = (
    Rule(
        NEEDLESS,
        """gradient_checkpointing gradient_checkpointing_kwargs activation_offloading auto_find_batch_size
        torch_empty_cache_steps""",
        _MEMORY,
    ),
    Rule(
        NEEDLESS,
        """fsdp fsdp_config local_rank ddp_timeout ddp_bucket_cap_mb ddp_broadcast_buffers
        ddp_find_unused_parameters""",
        SHARDING,
    ),
    Rule(
        NEEDLESS, "attn_implementation torch_compile torch_compile_backend torch_compile_mode tf32", _KERNELS
    ),
    Rule(NEEDLESS, "bf16", _PRECISION),
    Rule(NEEDLESS, "full_determinism", "Every run is deterministic."),
    Rule(
        NEEDLESS,
        """trust_remote_code remove_unused_columns dataset_num_proc dataloader_num_workers
        dataloader_pin_memory dataloader_prefetch_factor""",
        _LOADING,
    ),
    Rule(NEEDLESS, "pad_to_multiple_of", PADDING),
    Rule(NEEDLESS, "debug logging_nan_inf_filter include_tokens_per_second", LOGS),
    Rule(NEEDLESS, "save_safetensors save_only_model", _SAVING),
    Rule(DIFFERENT, "fp16", _PRECISION),
    Rule(DIFFERENT, "group_by_length", _ANY_LENGTH),
    Rule(DIFFERENT, "hub_model_id hub_strategy hub_revision", _NO_UPLOAD),
    Rule(DIFFERENT, "overwrite_output_dir", "Only --overwrite-output-dir in the command deletes a run."),
    Rule(DIFFERENT, "load_in_4bit load_in_8bit", UNQUANTISED_BASE),
    Rule(UNSUPPORTED, "neftune_noise_alpha", _NO_NOISE),
    Rule(UNSUPPORTED, "optim_args optim_target_modules", _ONLY_ADAMW),
    Rule(UNSUPPORTED, "dataloader_drop_last", "Every epoch trains on all of its rows."),
    Rule(
        REFUSED,
        "resume_from_checkpoint",
        "Use `true`, to go on with a run of ours. To start from another's weights, name them as the model.",
        flag="resume",
    ),
)

# These tables change nothing in a run without adapters.
SHARED_LORA = (
    Rule(UNSUPPORTED, "use_dora peft_use_dora", "DoRA is not implemented. Remove the key, for plain LoRA."),
)
TRL_LORA = (Rule(REFUSED, "lora_task_type", "Only CAUSAL_LM is trained here.", unless="CAUSAL_LM"),)
AXOLOTL_LORA = (
    Rule(NEEDLESS, "lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel", _KERNELS),
    Rule(NEEDLESS, "lora_on_cpu qlora_sharded_model_loading", _LOADING),
    Rule(NEEDLESS, "lora_fp32_gradients peft_autocast_adapter_dtype", "Adapters have fp32 master weights."),
    Rule(IDLE, "lora_fan_in_fan_out"),  # PEFT turns it off for Linear layers
    Rule(IDLE, "peft_layers_pattern loraplus_lr_embedding"),  # these go with others
    Rule(DIFFERENT, "merge_lora merge_method", "final/ holds the adapter. `export --merge` merges it."),
    Rule(UNSUPPORTED, "loraplus_lr_ratio", "Both halves of an adapter have one learning rate here."),
    Rule(UNSUPPORTED, "peft_ensure_weight_tying", "A tied embedding and head are trained apart here."),
    Rule(UNSUPPORTED, "peft", "LoftQ makes up for quantising the base, which is not done here."),
    Rule(UNSUPPORTED, "peft_init_lora_weights", "Adapters start as PEFT's do by default.", unless="true"),
    Rule(
        REFUSED,
        "peft_layers_to_transform",
        r"Name the layers in lora_target_modules, as in 'model\.layers\.(0|1)\..*_proj'.",
        unless="[]",
    ),
    Rule(REFUSED, "peft_layer_replication", "Layers are not repeated here. Remove the key."),
)

TRL = (
    Rule(NEEDLESS, "activation_checkpointing activation_checkpointing_kwargs use_cache", _MEMORY),
    Rule(NEEDLESS, "ddp_backend ddp_static_graph ignore_bias_buffers", SHARDING),
    Rule(NEEDLESS, "use_liger use_liger_kernel liger_kernel_config", _KERNELS),
    Rule(NEEDLESS, "dtype torch_dtype bf16_full_eval", _PRECISION),
    Rule(
        NEEDLESS,
        """dataset_batch_size label_names dataloader_in_order dataloader_persistent_workers
        dataloader_multiprocessing_context""",
        _LOADING,
    ),
    Rule(NEEDLESS, "pad_token padding_free eval_packing length_column_name", PADDING),
    Rule(
        NEEDLESS,
        """per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches eval_use_gather_object
        batch_eval_metrics prediction_loss_only include_for_metrics""",
        _EVALUATION,
    ),
    Rule(
        NEEDLESS,
        """log_level log_level_replica log_on_each_node logging_dir logging_strategy logging_first_step
        disable_tqdm skip_memory_metrics include_num_input_tokens_seen""",
        LOGS,
    ),
    Rule(
        NEEDLESS, "save_on_each_node enable_jit_checkpoint restore_callback_states_from_checkpoint", _SAVING
    ),
    Rule(IDLE, "do_train do_eval do_predict"),  # `trl sft` does not read them
    Rule(IDLE, "bnb_4bit_quant_type bnb_4bit_quant_storage use_bnb_nested_quant"),  # with load_in_4bit only
    Rule(DIFFERENT, "fp16_full_eval", _PRECISION),
    Rule(DIFFERENT, "push_to_hub hub_token hub_private_repo hub_always_push", _NO_UPLOAD),
    Rule(DIFFERENT, "project trackio_space_id trackio_bucket_id trackio_static_space_id", OTHER_LOGGERS),
    Rule(DIFFERENT, "eval_delay", "Evaluations are not put off."),
    Rule(DIFFERENT, "train_sampling_strategy", _ANY_LENGTH, unless="random"),
    Rule(UNSUPPORTED, "label_smoothing_factor", _PLAIN_LOSS),
    Rule(UNSUPPORTED, "ignore_data_skip", "A resumed run always goes on from its place in the data."),
    Rule(UNSUPPORTED, "parallelism_config", "Every GPU holds a shard. --context-parallel shares rows."),
    Rule(
        UNSUPPORTED,
        "average_tokens_across_devices",
        "The loss is the mean over all GPUs' targets.",
        unless="true",
    ),
    Rule(REFUSED, "loss_type", f"{_PLAIN_LOSS} Remove the key to train with it.", unless="nll chunked_nll"),
    Rule(REFUSED, "model_revision", _REVISION, unless="main", flag="model"),
    Rule(REFUSED, "model_init_kwargs", _OWN_FOLDER),
    Rule(REFUSED, "dataset_kwargs", "Records that hold input_ids are taken as they are. Remove the key."),
    Rule(
        REFUSED,
        "truncation_mode",
        "A chat that is too long keeps its start. Remove the key, or pass --overlong drop.",
        unless="keep_start",
        flag="overlong",
    ),
    # From the scripts of open-r1 and the alignment handbook.
    Rule(REFUSED, "system_prompt", _SYSTEM_MESSAGE),
    Rule(
        REFUSED,
        "dataset_mixer dataset_splits dataset_configs",
        "Name each data set with --data NAME,split=SPLIT,weight=SHARE.",
        flag="data",
    ),
)

# These two tables are for DPO, and come before the others. Any key of the first shows a file to be for DPO.
TRL_DPO = (
    Rule(NEEDLESS, "precompute_ref_log_probs precompute_ref_batch_size", _REFERENCE),
    Rule(NEEDLESS, "disable_dropout", "DPO has no dropout here."),
    # These only tune keys that are refused.
    Rule(IDLE, "f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha ref_model_sync_steps"),
    Rule(DIFFERENT, "max_prompt_length", "As in TRL 1.21, only max_length cuts a pair."),
    Rule(REFUSED, "label_smoothing use_weighting", _PLAIN_DPO),
    Rule(REFUSED, "ld_alpha loss_weights", _PLAIN_DPO, unless="1 1.0"),
    Rule(REFUSED, "f_divergence_type", _PLAIN_DPO, unless="reverse_kl"),
    Rule(REFUSED, "sync_ref_model", "The reference is the model that the run starts from. Remove the key."),
)
AXOLOTL_DPO = (
    Rule(NEEDLESS, "precompute_ref_log_probs", _REFERENCE),
    Rule(NEEDLESS, "dpo_use_liger_kernel dpo_use_logits_to_keep", _KERNELS),
    Rule(NEEDLESS, "dpo_padding_free", PADDING),
    Rule(IDLE, "max_prompt_len train_on_inputs"),
    Rule(DIFFERENT, "dpo_generate_during_eval", "No text is generated."),
    Rule(REFUSED, "dpo_label_smoothing dpo_use_weighting dpo_norm_loss rpo_alpha", _PLAIN_DPO),
    Rule(REFUSED, "dpo_ld_alpha dpo_loss_weights", _PLAIN_DPO, unless="1 1.0"),
)

_CAUSAL_MODELS = """
    AutoModelForCausalLM LlamaForCausalLM MistralForCausalLM Qwen2ForCausalLM Qwen3ForCausalLM
    Qwen3_5ForCausalLM Qwen3_5ForConditionalGeneration Qwen3MoeForCausalLM Qwen3_5MoeForCausalLM
    Qwen3_5MoeForConditionalGeneration
"""
# Those that only choose kernels, sharding or a logger.
_NEEDLESS_PLUGINS = """
    [] axolotl.integrations.liger.LigerPlugin axolotl.integrations.kernels.KernelsPlugin
    axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin axolotl.integrations.swanlab.SwanLabPlugin
    axolotl.integrations.expert_parallel.ExpertParallelPlugin
"""
AXOLOTL = (
    Rule(
        NEEDLESS,
        """selective_checkpointing layer_offloading tiled_mlp tiled_mlp_num_shards tiled_mlp_use_original_mlp
        chunked_cross_entropy chunked_cross_entropy_num_chunks max_memory gpu_memory_limit low_cpu_mem_usage
        gc_steps gc_collect_steps ple_cpu_offload""",
        _MEMORY,
    ),
    Rule(
        NEEDLESS,
        """ddp fsdp_version fsdp_final_state_dict_type deepcompile dp_shard_size dp_replicate_size device
        device_map world_size heads_k_stride ring_attn_func fp8_enable_fsdp_float8_all_gather
        expert_parallel_size""",
        SHARDING,
    ),
    Rule(
        NEEDLESS,
        """flash_attention sdp_attention flex_attention xformers_attention eager_attention sage_attention
        large_head_attention gemma4_hybrid_attn_impl flash_attn_d512 flash_attn_cross_entropy
        flash_attn_fuse_mlp flash_attn_fuse_qkv flash_attn_rms_norm flash_optimum flex_attn_compile_kwargs
        fa_varlen_kwargs_in_collator sdpa_varlen fused_attn_kernel use_kernels torch_compile_options
        torch_compile_regional cut_cross_entropy cut_cross_entropy_accum_c_fp32
        cut_cross_entropy_c_grad_chunk_size liger_rope liger_rms_norm liger_rms_norm_gated liger_layer_norm
        liger_swiglu liger_glu_activation liger_cross_entropy liger_fused_linear_cross_entropy
        liger_kernel_impl experts_implementation use_scattermoe use_sonicmoe""",
        _KERNELS,
    ),
    Rule(NEEDLESS, "bfloat16 fp32_norms fp32_norm_classes embeddings_skip_upcast", _PRECISION),
    Rule(
        NEEDLESS,
        """tokenizer_type tokenizer_use_fast tokenizer_save_jinja_files experimental_skip_move_to_device
        is_llama_derived_model is_mistral_derived_model is_qwen_derived_model is_falcon_derived_model
        hf_use_auth_token dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset
        num_dataset_shards_to_save preprocess_iterable""",
        _LOADING,
    ),
    Rule(
        NEEDLESS,
        """pad_to_sequence_len eval_sample_packing batch_flattening multipack_real_batches
        sample_packing_group_size sample_packing_bin_size sample_packing_sequentially sample_packing_eff_est
        sample_packing_mp_start_method streaming_multipack_buffer_size pretrain_multipack_buffer_size""",
        PADDING,
    ),
    Rule(NEEDLESS, "eval_batch_size", _EVALUATION),
    Rule(NEEDLESS, "include_tkps", LOGS),
    Rule(NEEDLESS, "eot_tokens", "The token that ends a turn is found in the chat template."),
    Rule(NEEDLESS, "freeze_mm_modules", "A vision tower is never trained."),
    # Axolotl's own bookkeeping.
    Rule(IDLE, "strict is_preprocess axolotl_config_path total_num_tokens total_supervised_tokens"),
    Rule(IDLE, "eta_min"),  # which its examples set, and it never reads
    Rule(DIFFERENT, "float16 float32", _PRECISION),
    Rule(DIFFERENT, "fp8_config", "fp8 has this trainer's own scaling."),
    Rule(DIFFERENT, "tokenizer_legacy", "tokenizer.json is used as it stands."),
    Rule(
        DIFFERENT,
        "mean_resizing_embeddings resize_token_embeddings_to_32x shrink_embeddings",
        "The embedding changes size only for new tokens, which start from the rows that spelt them.",
    ),
    Rule(
        DIFFERENT,
        "balance_labels label_balance_window_optim_steps",
        "Rows are filled by their tokens, and every target of an update counts equally.",
    ),
    Rule(DIFFERENT, "push_dataset_to_hub", _NO_UPLOAD),
    Rule(DIFFERENT, "export", "final/ is a Hugging Face folder, which llama.cpp's converter reads."),
    Rule(DIFFERENT, "save_first_step dynamic_checkpoint", "Checkpoints come at intervals, and on SIGTERM."),
    Rule(DIFFERENT, "wandb_run_id wandb_watch wandb_log_model", "W&B gets the metrics, under our own id."),
    Rule(
        DIFFERENT,
        """use_mlflow mlflow_tracking_uri mlflow_experiment_name mlflow_run_name hf_mlflow_log_artifacts
        use_comet comet_api_key comet_workspace comet_project_name comet_experiment_key comet_mode
        comet_online comet_experiment_config use_trackio trackio_project_name trackio_run_name
        trackio_space_id use_otel_metrics otel_metrics_host otel_metrics_port use_swanlab swanlab_project
        swanlab_experiment_name swanlab_description swanlab_mode swanlab_workspace swanlab_api_key
        swanlab_log_model swanlab_web_host swanlab_api_host swanlab_lark_webhook_url swanlab_lark_secret
        swanlab_log_completions swanlab_completion_log_interval swanlab_completion_max_buffer""",
        OTHER_LOGGERS,
    ),
    Rule(
        DIFFERENT,
        "profiler_steps profiler_steps_start sync_profiler_steps sync_profiler_start_step",
        "A run is not profiled. The package's `rehearse` times a step.",
    ),
    Rule(
        DIFFERENT,
        "loss_watchdog_threshold loss_watchdog_patience",
        "A run stops itself only on updates that are not finite (--max-skipped-updates).",
    ),
    Rule(
        DIFFERENT,
        """do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_dataset bench_split eval_table_size
        eval_max_new_tokens generate_samples num_generation_samples generation_max_new_tokens
        generation_temperature generation_top_p generation_top_k generation_prompt_ratio generation_do_sample
        gradio_title gradio_share gradio_server_name gradio_server_port gradio_max_new_tokens
        gradio_temperature""",
        "Evaluation scores the held-out data, and no text is generated.",
    ),
    Rule(DIFFERENT, "bnb_config_kwargs nf4_backend quantize_moe_experts", UNQUANTISED_BASE),
    Rule(
        DIFFERENT,
        "processor_type",
        "Images are read as the model's own processor reads them, and the vision tower stays frozen.",
    ),
    Rule(
        UNSUPPORTED, "image_size image_resize_algorithm", "Images keep their shape. max_pixels limits them."
    ),
    Rule(UNSUPPORTED, "noisy_embedding_alpha", _NO_NOISE),
    Rule(UNSUPPORTED, "early_stopping_patience", "Use load_best_model_at_end, which exports the best step."),
    Rule(UNSUPPORTED, "eval_sequence_len", "Held-out documents have the limit that sequence_len gives."),
    Rule(UNSUPPORTED, "embedding_lr embedding_lr_scale lr_groups", "All weights have one learning rate."),
    Rule(
        UNSUPPORTED,
        """lr_quadratic_warmup cosine_constant_lr_ratio lr_div_factor jagged_restart_steps
        jagged_restart_warmup_steps jagged_restart_anneal_steps""",
        "The rate rises in a line, and then follows lr_scheduler to the end.",
    ),
    Rule(
        UNSUPPORTED,
        """torchdistx_path adam_beta3 adam_epsilon2 dion_lr dion_momentum dion_rank_fraction
        dion_rank_multiple_of qgalore_rank qgalore_update_proj_gap qgalore_scale qgalore_proj_type
        qgalore_proj_quant qgalore_proj_bits qgalore_proj_group_size qgalore_cos_threshold qgalore_gamma_proj
        qgalore_queue_size""",
        _ONLY_ADAMW,
    ),
    Rule(UNSUPPORTED, "tensor_parallel_size", "Every GPU holds a shard and takes its own rows.", unless="1"),
    Rule(
        UNSUPPORTED,
        "use_ray ray_run_name ray_num_workers resources_per_worker",
        "Ray is not used. The run takes this machine's GPUs, or those of Slurm or torchrun.",
    ),
    Rule(UNSUPPORTED, "pretrain_multipack_attn", _APART, unless="true"),
    Rule(UNSUPPORTED, "pretraining_sample_concatenation", _APART),
    Rule(REFUSED, "plugins", "Axolotl's plugins cannot run here. Remove them.", unless=_NEEDLESS_PLUGINS),
    Rule(
        REFUSED,
        "model_type type_of_model",
        "Only Llama, Mistral and Qwen language models are trained here.",
        unless=_CAUSAL_MODELS,
        flag="model",
    ),
    Rule(REFUSED, "revision_of_model model_revision", _REVISION, unless="main", flag="model"),
    Rule(
        REFUSED,
        """base_model_config cls_model_config tokenizer_config model_config overrides_of_model_config
        model_kwargs overrides_of_model_kwargs rope_scaling added_tokens_overrides fix_untrained_tokens""",
        _OWN_FOLDER,
    ),
    Rule(
        REFUSED,
        "tokenizer_use_mistral_common",
        "Remove the key to use the model's tokenizer.json and chat template.",
    ),
    Rule(REFUSED, "processor_kwargs", "Remove the key, and limit the images' size with max_pixels."),
    Rule(REFUSED, "role_boundaries", "Turns are found in the chat template. Remove the key."),
    Rule(REFUSED, "gptq", "Remove the key, and name the model's bf16 or FP8 release.", flag="model"),
    Rule(
        REFUSED,
        """qat quantization model_quantization_config model_quantization_config_kwargs nvfp4_merge_aware
        use_onebitllms""",
        "Training for a quantised model is not implemented. Remove the key to train one in bf16.",
    ),
    Rule(
        REFUSED,
        "use_dft use_eaft eaft_alpha eaft_k liger_use_token_scaling",
        f"{_PLAIN_LOSS} Remove the key to train with it.",
    ),
    Rule(
        REFUSED,
        """trainer_cls diffusion_lm num_labels center_rewards_coefficient trl vllm ebft rl_beta max_prompt_len
        precompute_ref_log_probs dpo_beta dpo_use_weighting dpo_label_smoothing dpo_use_liger_kernel
        dpo_padding_free dpo_loss_type dpo_loss_weights dpo_ld_alpha dpo_norm_loss dpo_use_logits_to_keep
        dpo_generate_during_eval rpo_alpha orpo_alpha cpo_alpha simpo_gamma kto_desirable_weight
        kto_undesirable_weight rl reward_model process_reward_model""",
        "The command does supervised fine-tuning, and with `rl: dpo` DPO.",
    ),
    Rule(
        REFUSED,
        """relora relora_prune_ratio relora_prune_method relora_cpu_offload lisa_n_layers lisa_step_interval
        lisa_layers_attribute s2_attention scaling_softmax scaling_softmax_factor scaling_softmax_bias
        use_pose pose_split_on_token_ids pose_max_context_len pose_num_chunks llama4_linearized_experts
        mixlora_num_experts mixlora_top_k mixlora_router_aux_loss_coef mixlora_router_init_range
        mixlora_jitter_noise mixlora_expert_lora_r mixlora_expert_lora_alpha mixlora_expert_lora_dropout""",
        "This method is not implemented. Remove the key, for plain fine-tuning.",
    ),
    Rule(REFUSED, "max_packed_sequence_len", "Use sequence_len and sample_packing, as Axolotl now does."),
    Rule(REFUSED, "default_system_message", _SYSTEM_MESSAGE),
    Rule(
        REFUSED,
        "dataset_exact_deduplication min_sample_len dataset_shard_num dataset_shard_idx",
        "No record is filtered out here. Filter the data first, and remove the key.",
    ),
)

# The keys of one of Axolotl's `datasets`.
_RENAME = "Rename it in the records to"
AXOLOTL_DATA_SET = (
    Rule(NEEDLESS, "trust_remote_code preprocess_shards", _LOADING),
    Rule(REFUSED, "message_field_role", f"{_RENAME} `role`.", unless="role from"),
    Rule(REFUSED, "message_field_content", f"{_RENAME} `content`.", unless="content value"),
    Rule(REFUSED, "message_field_training", f"{_RENAME} `train`.", unless="train training weight loss"),
    Rule(
        REFUSED,
        "field_thinking template_thinking_key",
        f"{_RENAME} `reasoning_content`.",
        unless="reasoning_content reasoning thinking",
    ),
    Rule(
        REFUSED,
        "split_thinking",
        "Only a <think> block is read as reasoning, and it always is. Use those tags, and remove the key.",
    ),
    Rule(
        REFUSED,
        "roles_to_train",
        "The targets are the assistant's turns, or with train_on_inputs every token.",
        unless="assistant gpt",
    ),
    Rule(REFUSED, "train_on_eos train_on_eot", "Each trained turn's end token is trained.", unless="turn"),
    Rule(REFUSED, "message_field_training_detail", "A turn is trained whole. `input_output` masks any part."),
    Rule(REFUSED, "drop_system_message", "Remove the system messages from the records, and then the key."),
    Rule(REFUSED, "shards shards_idx", "Take a part with a slice, as in `split: train[:25%]`."),
    Rule(
        REFUSED,
        "conversation input_transform input_format field_human field_model",
        "Write the records as chats, and use `type: chat_template`.",
    ),
    Rule(REFUSED, "logprobs_field temperature", "Write the teacher's targets as `target_ids` and `weights`."),
)
