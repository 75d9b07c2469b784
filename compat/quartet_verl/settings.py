"""verl's names for settings, and Quartet's. docs/verl.md shows these tables.

Each table holds the names under one of verl's tables. Each text completes the sentence "verl's NAME
is ...". Where two names end alike, the earlier one answers for that ending alone.
"""

_BY_TOKENS = "not needed: batches are packed, and divided by train.micro_batch_tokens"
_CHOSEN = "not needed: Quartet chooses kernels, caches and processes"
_PLACED = "not needed: Quartet places reward models"
_AS_THE_POLICY = "not supported: the critic has the policy's other settings"

TABLES = {
    "data": {
        "train_files": "data.train, or a table in data.blend for each of several files",
        "val_files": "data.eval",
        "train_max_samples": "data.rows",
        "val_max_samples": "data.eval_rows",
        "train_batch_size": "rollout.prompts_per_step",
        "max_prompt_length": "data.max_prompt_tokens",
        "max_response_length": "rollout.max_new_tokens",
        "filter_overlong_prompts truncation": 'data.overlong, where "cut" is left truncation',
        "image_key": "data.images_key",
        "apply_chat_template_kwargs": "data.chat_template_kwargs",
        "seed": "run.seed",
        "gen_batch_size": "not needed: rollout.filter samples until the step is full",
        "val_batch_size dataloader_num_workers return_* use_shm": _CHOSEN,
        "custom_cls.* reward_fn_key video_key audio_key": "not supported",
    },
    "algorithm": {
        "adv_estimator": (
            'algorithm, with "ppo" for gae, "grpo", "rloo", "reinforce++" or "reinforce++-baseline"'
        ),
        "norm_adv_by_std_in_grpo": 'algorithm "grpo" if true, and "dr-grpo" if false',
        "gamma": "train.gamma",
        "lam": "train.gae_lambda",
        "use_kl_in_reward": 'train.kl_in = "reward" for PPO and REINFORCE++, and otherwise "score"',
        "kl_penalty": "train.kl_estimator, with k1 for kl, k2 for mse and k3 for low_var_kl",
        "kl_ctrl.kl_coef": "train.kl_coef",
        "kl_ctrl.type kl_ctrl.target_kl": "train.kl_target, which makes the coefficient adaptive",
        "kl_ctrl.horizon": "train.kl_horizon",
        "filter_groups.enable": 'rollout.filter = "equal"',
        "filter_groups.metric": "rollout.filter_by",
        "rollout_correction.rollout_is_threshold": "train.correction_high",
        "rollout_correction.*": "train.correction",
        "use_pf_ppo pf_ppo.*": "not supported",
    },
    "actor_rollout_ref.model": {
        "path lora_adapter_path": "model.name",
        "trust_remote_code": "model.trust_remote_code",
        "custom_chat_template": "data.chat_template, a .jinja file",
        "lora_rank lora.rank": "model.lora_rank",
        "lora_alpha lora.alpha": "model.lora_alpha",
        "target_modules": "model.lora_targets, a list",
        "enable_gradient_checkpointing": "train.activation_checkpointing",
        "use_remove_padding": _BY_TOKENS,
        "use_liger use_fused_kernels": _CHOSEN,
    },
    "actor_rollout_ref.actor": {
        "optim.lr": "train.learning_rate",
        "optim.lr_warmup_steps": "train.warmup_steps",
        "optim.lr_warmup_steps_ratio": "train.warmup_share",
        "optim.lr_scheduler_type optim.warmup_style": "train.schedule",
        "optim.min_lr_ratio": "train.final_rate_share",
        "optim.betas": "train.adam_beta1 and train.adam_beta2",
        "optim.weight_decay": "train.weight_decay",
        "optim.clip_grad grad_clip": "train.max_grad_norm",
        "ppo_mini_batch_size": (
            "train.mini_batches, which counts updates: train_batch_size / ppo_mini_batch_size"
        ),
        "ppo_epochs": "train.passes",
        "clip_ratio clip_ratio_low": "train.clip",
        "clip_ratio_high": "train.clip_high",
        "clip_ratio_c": "train.dual_clip",
        "loss_agg_mode": (
            'train.average, with "token" for token-mean, "sequence" for seq-mean-token-mean, '
            '"sum" for seq-mean-token-sum and "constant" for seq-mean-token-sum-norm'
        ),
        "policy_loss.loss_mode": 'algorithm "gspo" for gspo; train.loss takes a loss of your own',
        "entropy_coeff": "train.entropy_coef",
        "use_kl_loss": 'train.kl_in = "loss"',
        "kl_loss_coef": "train.kl_coef",
        "kl_loss_type": "train.kl_estimator, with k2 for mse and k3 for low_var_kl",
        "freeze_vision_tower": "model.freeze_vision",
        "ppo_max_token_len_per_gpu": "train.micro_batch_tokens",
        "ulysses_sequence_parallel_size": "train.sequence_parallel",
        "fsdp_config.param_offload fsdp_config.optimizer_offload": (
            "placement.sleep, which frees the GPUs for sampling; see also train.offload"
        ),
        "strategy fsdp_config.* megatron.*": "train.zero_stage and train.tensor_parallel",
        "ppo_micro_batch_size ppo_micro_batch_size_per_gpu use_dynamic_bsz": _BY_TOKENS,
        "use_torch_compile entropy_checkpointing entropy_from_logits_*": _CHOSEN,
        "shuffle data_loader_seed checkpoint.* profiler.*": "not supported",
    },
    "actor_rollout_ref.rollout": {
        "n": "rollout.samples_per_prompt",
        "temperature": "rollout.temperature",
        "top_p": "rollout.top_p",
        "top_k": 'rollout.top_k, with "auto" for -1',
        "prompt_length": "data.max_prompt_tokens",
        "response_length": "rollout.max_new_tokens",
        "max_model_len": "data.max_length",
        "do_sample": "not needed: training always samples",
        "name": 'rollout.engine, "vllm" or "torch"',
        "dtype": "model.precision",
        "gpu_memory_utilization": "rollout.gpu_memory_fraction",
        "tensor_model_parallel_size": "rollout.tensor_parallel",
        "pipeline_model_parallel_size": "rollout.pipeline_parallel",
        "free_cache_engine": "placement.sleep",
        "engine_kwargs.* max_num_seqs max_num_batched_tokens enforce_eager": "rollout.engine_args",
        "val_kwargs.n": "eval.samples_per_prompt",
        "val_kwargs.temperature val_kwargs.do_sample": "eval.temperature, where 0 is greedy",
        "val_kwargs.top_k val_kwargs.top_p trace.* profiler.* quantization.*": "not supported",
        "multi_turn.max_assistant_turns": "environment.max_turns",
        "multi_turn.* agent.*": "environment.function, which runs an episode",
        "log_prob_micro_batch_size_per_gpu log_prob_*": _BY_TOKENS,
        "mode load_format layered_summon enable_* calculate_log_probs": _CHOSEN,
    },
    "actor_rollout_ref": {
        "ref.*": "not needed: a reference is loaded and placed if train.kl_coef is above 0",
        "hybrid_engine": "placement.colocate",
    },
    "critic": {
        "model.path": "model.critic",
        "optim.lr": "train.critic_learning_rate",
        "cliprange_value": "train.value_clip",
        "enable": 'algorithm "ppo"',
        "ppo_* forward_* optim.* model.* fsdp.* profiler.* strategy ulysses_* grad_clip "
        "loss_agg_mode shuffle": _AS_THE_POLICY,
    },
    "reward": {
        "custom_reward_function.path custom_reward_function.name": (
            "rewards.function, as FILE.py:NAME"
        ),
        "custom_reward_function.reward_kwargs.*": "bound with functools.partial, in your file",
        "reward_kwargs.overlong_buffer_cfg.*": (
            "shaping.overlong_share and shaping.overlong_penalty"
        ),
        "reward_model.enable reward_model.model_path": "rewards.model",
        "num_workers": "rewards.workers",
        "preset": "rewards.rule, or rewards.function with the file of verl's scorer",
        "reward_manager.*": "not needed: functions are called as the naive manager calls them",
        "reward_model.*": _PLACED,
        "sandbox_fusion.*": "not supported; call the sandbox from your reward function",
    },
    "reward_model": {"model.path": "rewards.model", "rollout.*": _PLACED},
    "distillation": {
        "enabled": 'algorithm "on-policy-distill"',
        "teacher_models.teacher_model.model_path": "model.teacher",
        "teacher_models.* distillation_loss.*": "not supported",
    },
    "global_profiler": {"*": "not supported; runs export OpenTelemetry traces"},
    "trainer": {
        "total_epochs": "train.epochs",
        "total_training_steps": "train.steps",
        "critic_warmup": "train.critic_warmup",
        "test_freq": "eval.every",
        "save_freq": "train.checkpoint_every",
        "max_actor_ckpt_to_keep max_critic_ckpt_to_keep": "train.keep_checkpoints",
        "default_local_dir experiment_name": "run.dir",
        "logger": "run.log_to",
        "project_name": "the variable WANDB_PROJECT or MLFLOW_EXPERIMENT_NAME",
        "rollout_data_dir validation_data_dir log_val_generations": "run.logged_samples",
        "n_gpus_per_node": "not needed: a run takes the visible GPUs, or those of gpus.trainer",
        "nnodes": "ray.gpus, a count of GPUs, with ray.address",
        "resume_mode": "not needed: the same command resumes the run",
        "resume_from_path": "run.branch_from, for one of Quartet's checkpoints",
        "default_hdfs_dir": "run.store",
        "val_before_train": "not needed: held-out data is always evaluated before training",
        "val_only": "the command `quartet eval`",
        "balance_batch": _BY_TOKENS,
    },
}
SETTINGS = {
    f"{table}.{name}": text
    for table, rows in TABLES.items()
    for names, text in rows.items()
    for name in names.split()
}
