"""TRL's names for settings, and Quartet's. docs/trl.md shows these tables.

The names are those of TRL's trainers and configs, of transformers' TrainingArguments and of peft's
LoraConfig. Each text completes the sentence "TRL's NAME is ...".
"""

TABLES = {
    "The trainer's arguments": {
        "model model_name_or_path": "model.name, a hub id or a folder",
        "model_revision": "the end of model.name, as in NAME@REVISION",
        "trust_remote_code": "model.trust_remote_code",
        "args": "the settings of the tables rollout, train and eval, as plain dicts",
        "ref_model": "model.reference",
        "train_dataset": "data.train",
        "eval_dataset": "data.eval",
        "reward_funcs": "one table in rewards for each, with rewards.function or rewards.model",
        "reward_weights": "rewards.weight, in each reward's table",
        "peft_config use_peft": "model.lora_rank, which turns LoRA on",
        "quantization_config load_in_4bit bnb_4bit_* use_bnb_nested_quant": (
            "model.four_bit, which is NF4"
        ),
        "tools environment_factory rollout_func": "environment.function, which runs an episode",
        "formatting_func": "data.prompt_template, or a map over the data set",
    },
    "Sampling": {
        "num_generations": "rollout.samples_per_prompt",
        "num_generations_eval": "eval.samples_per_prompt",
        "max_completion_length": "rollout.max_new_tokens",
        "generation_batch_size": "rollout.prompts_per_step, once divided by num_generations",
        "steps_per_generation": "train.mini_batches, once divided by gradient_accumulation_steps",
        "num_iterations": "train.passes",
        "temperature": "rollout.temperature",
        "top_p": "rollout.top_p",
        "top_k": 'rollout.top_k, with "auto" for 0',
        "max_tool_calling_iterations": "environment.max_turns, which also counts the first answer",
        "use_vllm": "rollout.engine, which is vLLM by default where that can run",
        "vllm_mode": "placement.colocate",
        "vllm_enable_sleep_mode": "placement.sleep",
        "vllm_gpu_memory_utilization": "rollout.gpu_memory_fraction",
        "vllm_tensor_parallel_size": "rollout.tensor_parallel",
        "vllm_server_* vllm_group_port": "services.rollout, for Quartet's own rollout services",
    },
    "Losses": {
        "beta": "train.kl_coef for GRPO and RLOO, and train.beta for DPO and KTO",
        "epsilon": "train.clip",
        "epsilon_high": "train.clip_high",
        "delta": "train.dual_clip",
        "loss_type": (
            'train.average for GRPO, with "sequence" for grpo, "token" for dapo and "constant" '
            'for dr_grpo; for DPO it is algorithm "dpo" or "ipo"'
        ),
        "loss_weights": "train.nll_coef, for the weight of DPO's sft loss",
        "scale_rewards": 'algorithm "grpo" for group, and "dr-grpo" for none',
        "normalize_advantages": "train.whiten_advantages, which is over tokens",
        "importance_sampling_level": "train.ratio",
        "reward_clip_range": "shaping.clip, one bound for both sides",
        "entropy_coef": "train.entropy_coef",
        "router_aux_loss_coef": "train.router_coef",
        "vllm_importance_sampling_correction vllm_importance_sampling_mode": "train.correction",
        "vllm_importance_sampling_clip_min": "train.correction_low",
        "vllm_importance_sampling_clip_max vllm_importance_sampling_cap": "train.correction_high",
        "mask_truncated_completions": "not supported; shaping.unfinished_reward sets their reward",
        "label_smoothing": "train.label_smoothing, as in conservative DPO, not the robust loss",
        "desirable_weight": "train.desirable_weight",
        "undesirable_weight": "train.undesirable_weight",
        "center_rewards_coefficient": "not supported; data.reference centres the scores afterwards",
    },
    "Steps and the optimizer": {
        "per_device_train_batch_size gradient_accumulation_steps": (
            "part of rollout.prompts_per_step in RL, which counts prompts, and otherwise of "
            "train.batch_size; both count a whole step over all GPUs"
        ),
        "max_steps": "train.steps, where a step is one round of sampling with all its updates",
        "num_train_epochs": "train.epochs, a whole number",
        "learning_rate": "train.learning_rate",
        "lr_scheduler_type": "train.schedule",
        "lr_scheduler_kwargs": "train.final_rate_share, for min_lr_rate",
        "warmup_steps": "train.warmup_steps, or train.warmup_share if it is below 1",
        "optim": "train.optimizer",
        "adam_beta1": "train.adam_beta1",
        "adam_beta2": "train.adam_beta2",
        "adam_epsilon": "train.adam_epsilon",
        "weight_decay": "train.weight_decay",
        "max_grad_norm": "train.max_grad_norm",
        "seed data_seed": "run.seed",
        "bf16 fp16 dtype model_init_kwargs": "model.precision, by default bfloat16 on a GPU",
        "gradient_checkpointing* activation_checkpointing*": "train.activation_checkpointing",
        "deepspeed fsdp fsdp_config": "train.zero_stage, with train.offload",
        "parallelism_config": "train.tensor_parallel and train.sequence_parallel",
    },
    "Data": {
        "max_length": "data.max_length",
        "truncation_mode": 'data.overlong, where "cut" keeps the start',
        "dataset_text_field": "data.text_key",
        "completion_only_loss assistant_only_loss": "data.train_on",
        "chat_template_path": "data.chat_template, a .jinja file",
        "chat_template_kwargs": "data.chat_template_kwargs",
        "shuffle_dataset train_sampling_strategy": "data.shuffle",
    },
    "LoRA": {
        "r lora_r": "model.lora_rank",
        "lora_alpha": "model.lora_alpha",
        "lora_dropout": "model.lora_dropout, for methods that sample nothing",
        "target_modules lora_target_modules target_parameters lora_target_parameters": (
            "model.lora_targets, a list of the ends of names"
        ),
        "modules_to_save lora_modules_to_save": "model.lora_whole_modules",
        "use_rslora": "model.lora_rslora",
        "trainable_token_indices": "model.lora_tokens, as texts",
        "exclude_modules layers_to_transform layers_pattern rank_pattern alpha_pattern": (
            "taken from an adapter that you save with peft and give as model.name"
        ),
    },
    "Output": {
        "output_dir run_name": "run.dir",
        "report_to": "run.log_to, a list",
        "save_steps save_strategy": "train.checkpoint_every",
        "save_total_limit": "train.keep_checkpoints",
        "eval_steps eval_strategy": "eval.every",
        "metric_for_best_model greater_is_better load_best_model_at_end": (
            "eval.best, whose checkpoint `quartet export --best` makes a model of"
        ),
        "log_completions num_completions_to_print log_unique_prompts": "run.logged_samples",
    },
    "Not needed": {
        "resume_from_checkpoint ignore_data_skip enable_jit_checkpoint": (
            "not needed: the same call resumes the run"
        ),
        "packing* eval_packing padding_free pad_* per_device_eval_batch_size auto_find_batch_size "
        "average_tokens_across_devices": (
            "not needed: batches are packed, and divided by train.micro_batch_tokens"
        ),
        "processing_class reward_processing_classes eos_token task_type lora_task_type "
        "fan_in_fan_out vllm_max_model_length": "not needed: it comes from the model",
        "logging_* eval_on_start do_train do_eval": (
            "not needed: every step is logged, and held-out data is also evaluated before training"
        ),
        "remove_unused_columns": "not needed: reward functions get every column",
        "disable_dropout": "not needed: the model's dropout is always off",
        "precompute_ref_*": "not needed: the reference's log-probabilities are always cached",
        "attn_implementation use_liger_kernel torch_* tf32 use_cpu use_cache cache_implementation "
        "use_transformers_* vllm_model_impl ds3_gather_for_generation dataloader_* ddp_* "
        "transformers_continuous_* dataset_num_proc accelerator_config local_rank": (
            "not needed: Quartet chooses devices, kernels and processes"
        ),
    },
    "Not supported": {
        "min_p repetition_penalty generation_kwargs vllm_structured_outputs_regex": (
            "not supported: sampling has a temperature, top-k, top-p and rollout.stop"
        ),
        "push_to_hub hub_*": "not supported; upload the run's model/ with `hf upload`",
        "compute_loss_func top_entropy_quantile off_policy_mask_threshold sapo_* vespo_*": (
            "not supported; in RL, train.loss takes a loss of your own"
        ),
        "sync_ref_model ref_model_* multi_objective_aggregation use_adaptive_entropy "
        "entropy_coef_* entropy_target use_bias_correction_kl cast_lm_head_to_fp32 ld_alpha "
        "f_divergence_type f_alpha_divergence_coef use_weighting discopop_tau "
        "label_smoothing_factor neftune_noise_alpha activation_offloading optimizers "
        "data_collator dataset_kwargs compute_metrics log_multimodal log_completions_hub_repo "
        "load_in_8bit use_dora init_lora_weights bias lora_bias": ("not supported"),
    },
    "Names of earlier releases": {
        "max_prompt_length": "data.max_prompt_tokens",
        "max_seq_length": "data.max_length",
        "warmup_ratio": "train.warmup_share",
        "evaluation_strategy": "eval.every",
        "rpo_alpha": "train.nll_coef",
    },
}
SETTINGS = {
    name: text for rows in TABLES.values() for names, text in rows.items() for name in names.split()
}
