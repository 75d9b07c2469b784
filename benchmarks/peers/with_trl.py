"""TRL's GRPOTrainer, with every setting that makes it faster at the same work."""

import runpy
import sys
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from benchmarks.peers.common import CUDA, FOLDER, JOB, Recorder, make_reward
from benchmarks.workloads import LEARNING_RATE

if "--onednn" in sys.argv:
    # No setting of TRL's or torch's does this. It shows how much of the ratio is the kernels'.
    SOURCE = Path(__file__).parents[2] / "lib/quartet/models/onednn.py"
    KERNELS = runpy.run_path(str(SOURCE))["take_over_products"]()


def main():
    recorder, score, lengths = Recorder(), make_reward(), []

    def reward(text, completions, completion_ids, **_):
        lengths.append(sum(map(len, completion_ids)) / len(completion_ids))
        with recorder.phase("score"):
            return score(text, [c[0]["content"] if JOB["chat"] else c for c in completions])

    class Timed(GRPOTrainer):
        def _generate(self, *args, **kwargs):
            with recorder.phase("sample"):
                return super()._generate(*args, **kwargs)

        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            method = super()._get_per_token_logps_and_entropies
            return (method if torch.is_grad_enabled() else recorder.phase("score")(method))(
                *args, **kwargs
            )

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            recorder.step(lengths[-1])

    sequences = JOB["prompts"] * JOB["samples"]
    micro_batch = min(JOB["peer_micro_batch"], sequences)
    config = GRPOConfig(
        output_dir=str(FOLDER),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not CUDA,
        bf16=CUDA,
        use_vllm="--vllm" in sys.argv,
        vllm_gpu_memory_utilization=JOB["sampler_memory"] or 0.3,
        vllm_importance_sampling_correction=False,
        vllm_max_model_length=2048,
        disable_dropout=True,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=sequences // micro_batch,
        pad_to_multiple_of=None,
        num_generations=JOB["samples"],
        max_completion_length=JOB["new_tokens"],
        beta=JOB["kl_coef"],
        loss_type="grpo",
        learning_rate=LEARNING_RATE,
        max_steps=JOB["steps"],
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [
        {"prompt": [{"role": "user", "content": t}] if JOB["chat"] else t, "text": t}
        for t in JOB["texts"]
    ]
    Timed(JOB["model"], reward, config, Dataset.from_list(rows), callbacks=[Steps()]).train()


if __name__ == "__main__":
    main()
