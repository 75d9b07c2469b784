"""OpenRLHF's flags, under their dotted names of v0.11."""


def _table(text: str) -> dict[str, str]:
    """Maps each spelling to its dotted name, given words of the form `dotted` or `dotted=flat`."""
    names: dict[str, str] = {}
    for dotted, _, flat in (word.partition("=") for word in text.split()):
        short = [dotted.rpartition(".")[2], dotted.replace(".", "_")]
        names |= dict.fromkeys([dotted, *(flat.split(",") if flat else short)], dotted)
    return names


_TRANSLATED = """
    model.model_name_or_path=pretrain,actor.model_name_or_path
    reward.model_name_or_path=reward_pretrain critic.model_name_or_path=critic_pretrain
    ref.model_name_or_path=ref_pretrain reward.remote_url=remote_rm_url train.agent_func_path
    reward.normalize_enable=normalize_reward reward.clip_range reward.overlong_buffer_len
    reward.overlong_penalty_factor reward.stop_properly_penalty_coef
    train.async_enable=async_train train.async_queue_size train.batch_size=train_batch_size
    train.max_epochs train.num_episodes train.seed train.enable_ema train.ema_beta
    rollout.batch_size=rollout_batch_size rollout.n_samples_per_prompt rollout.max_new_tokens
    rollout.temperature rollout.top_p prompt_max_len generate_max_len
    algo.advantage.estimator=advantage_estimator algo.advantage.gamma algo.advantage.lambd
    algo.advantage.no_std_norm=no_advantage_std_norm
    algo.advantage.is_correction_enable=enable_vllm_is_correction
    algo.advantage.is_correction_type=vllm_is_correction_type
    algo.advantage.is_correction_threshold=vllm_is_truncated_threshold
    algo.kl.init_coef=init_kl_coef algo.kl.estimator=kl_estimator algo.kl.use_loss=use_kl_loss
    algo.kl.target=kl_target algo.kl.horizon=kl_horizon
    algo.dynamic_filtering_enable=dynamic_filtering
    algo.dynamic_filtering_range=dynamic_filtering_reward_range
    actor.eps_clip actor.eps_clip_low_high actor.dual_clip actor.policy_loss_type
    actor.entropy_coef=entropy_loss_coef actor.freeze_visual_encoder critic.value_clip
    critic.freezing_steps=freezing_actor_steps critic.adam.lr=critic_learning_rate
    adam.lr=learning_rate,actor_learning_rate adam.betas=adam_betas adam.eps=adam_eps
    adam.weight_decay=l2 optim lr_scheduler lr_warmup_ratio min_lr_ratio max_norm
    model.beta model.label_smoothing model.nll_loss_coef model.ipo_enable=ipo
    model.aux_loss_coef=aux_loss_coef,actor.aux_loss_coef model.loss_type=loss
    model.margin_loss_enable=margin_loss model.pretrain_mode_enable=pretrain_mode
    desirable_loss_weight undesirable_loss_weight teacher_model kd_coef placeholder_token
    reward_tokens data.dataset=dataset,prompt_data,data.prompt_dataset
    data.dataset_probs=dataset_probs,prompt_data_probs,data.prompt_probs
    data.dataset_split=dataset_split,prompt_split,train_split,data.prompt_split
    data.input_key data.output_key data.label_key data.prompt_key data.chosen_key data.rejected_key
    data.image_key data.max_images_per_prompt data.input_template data.apply_chat_template
    data.tokenizer_chat_template data.multiturn data.max_samples data.max_len
    eval.dataset=eval_dataset eval.split=eval_split eval.steps=eval_steps
    eval.temperature=eval_temperature eval.n_samples_per_prompt=eval_n_samples_per_prompt
    ds.param_dtype ds.load_in_4bit ds.value_head_prefix ds.lora.rank=lora_rank
    ds.lora.alpha=lora_alpha ds.lora.target_modules ds.lora.dropout=lora_dropout
    ckpt.output_dir=save_path ckpt.save_steps ckpt.max_num=max_ckpt_num
    logger.wandb.key=use_wandb logger.tensorboard_dir=use_tensorboard host port
"""
_ROLES = ("actor", "critic", "ref", "reward")
# Each key is the reason why its flags are not needed.
_UNNEEDED = {
    "services are placed on the GPUs that there are; for several nodes, set ray.address": """
        vllm.num_engines vllm.tensor_parallel_size=vllm_tensor_parallel_size
        train.colocate_all=colocate_all_models train.colocate_actor_ref train.colocate_critic_reward
        vllm.enable_sleep=vllm_enable_sleep ds.enable_sleep=deepspeed_enable_sleep local_rank
    """
    + " ".join(f"{r}.{k}={r}_{k}" for r in _ROLES for k in ("num_nodes", "num_gpus_per_node")),
    "chosen so that the run fits in memory; `quartet plan` shows how": """
        ds.zero_stage ds.adam_offload ds.zpg vllm.gpu_memory_utilization actor_init_on_gpu
        ref.offload=ref_offload,ref_reward_offload reward.offload=reward_offload teacher_offload
        model.gradient_checkpointing_enable=gradient_checkpointing
        model.gradient_checkpointing_reentrant=gradient_checkpointing_use_reentrant
        actor.gradient_checkpointing_enable actor.gradient_checkpointing_reentrant
    """,
    "it changes no result; if a model or a sequence does not fit, see docs/large-models.md": """
        ds.tensor_parallel_size=ds_tensor_parallel_size ds.ring_attn_size
        ds.ring_attn_head_stride=ring_head_stride
    """,
    "batches are always packed, and divided by their tokens": """
        train.micro_batch_size=micro_train_batch_size ds.packing_samples batch_size
        rollout.micro_batch_size=micro_rollout_batch_size rollout.vllm_generate_batch_size
        train.dynamic_batch_enable=use_dynamic_batch
        train.max_tokens_per_gpu=train_max_tokens_per_gpu
        rollout.max_tokens_per_gpu=rollout_max_tokens_per_gpu
    """,
    "kernels, caches and transports are chosen for the device": """
        ds.attn_implementation ds.experts_implementation ds.use_liger_kernel ds.deepcompile
        flash_attn ds.overlap_comm vllm.enforce_eager vllm.enable_prefix_caching vllm.sync_backend
        vllm.sync_with_ray data.dataloader_num_workers data.disable_fast_tokenizer bf16
    """,
    "always so": """
        ds.grad_accum_dtype model.compute_fp32_loss_enable=compute_fp32_loss
        train.full_determinism_enable=full_determinism train.partial_rollout_enable=partial_rollout
        logger.logging_steps perf
    """,
    "checkpoints lie in the run folder, the same command resumes, and `quartet export` makes a "
    "model of any": """
        ckpt.path=ckpt_path ckpt.load_enable=load_checkpoint ckpt.save_hf=save_hf_ckpt
        ckpt.disable_ds=disable_ds_ckpt ckpt.max_mem=max_ckpt_mem
        ds.use_universal_ckpt=use_ds_universal_ckpt critic.save_value_network
    """,
    "the best checkpoint is kept, by the metric in eval.best": "ckpt.best_metric_key",
    "W&B takes it from WANDB_ENTITY, WANDB_PROJECT and the like": (
        " ".join(f"logger.wandb.{k}=wandb_{k}" for k in ("org", "group", "project", "run_name"))
    ),
    "only Muon reads it": """
        muon.lr=muon_lr muon.momentum muon.ns_steps muon.nesterov muon.no_nesterov
    """,
    "it has no effect without --pretrain_data": "ptx_coef pretrain_data_probs pretrain_split",
}
_REFUSED = {
    "models come from the Hugging Face hub or a folder; download them first": "use_ms",
    "an RL run has no pre-training loss; add an `sft` stage": "pretrain_data",
}
UNNEEDED = {name: why for why, text in _UNNEEDED.items() for name in _table(text).values()}
REFUSED = {name: why for why, text in _REFUSED.items() for name in _table(text).values()}
NAMES = _table(" ".join([_TRANSLATED, *_UNNEEDED.values(), *_REFUSED.values()]))

OPTIMIZER = [
    name
    for name in dict.fromkeys(NAMES.values())
    if name.startswith(("adam.", "muon.", "lr_", "optim", "min_lr", "max_norm"))
]
NAMES |= {f"actor.{name}": name for name in OPTIMIZER}
NAMES |= {f"critic.{name}": f"critic.{name}" for name in OPTIMIZER}
