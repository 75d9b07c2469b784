"""Two passes of TRL over given episodes. It runs in TRL's own environment: CASES.json OUT.pt."""

import json
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset


def update(job, case, folder):
    class Fixed(getattr(trl, f"{case['trainer']}Trainer")):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            ids = job["responses"]
            return (ids, None) if case["trainer"] == "GRPO" else ids

    config = getattr(trl, f"{case['trainer']}Config")(
        output_dir=folder,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        disable_dropout=True,
        gradient_checkpointing=False,
        per_device_train_batch_size=len(job["responses"]),
        num_generations=len(job["responses"]) // len(job["prompts"]),
        max_completion_length=job["limit"],
        temperature=0.7,
        shuffle_dataset=False,
        num_iterations=case["passes"],
        max_steps=case["passes"],
        learning_rate=job["rate"],
        lr_scheduler_type="constant",
        adam_epsilon=1e-6,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **case["settings"],
    )
    prompts = Dataset.from_list([{"prompt": prompt} for prompt in job["prompts"]])
    trainer = Fixed(job["model"], lambda **_: job["rewards"], config, prompts)
    trainer.train()
    moments = {
        name: trainer.optimizer.state[p]["exp_avg"] for name, p in trainer.model.named_parameters()
    }
    updates = trainer.state.log_history[: case["passes"]]
    return {"loss": sum(record["loss"] for record in updates) / len(updates), "moments": moments}


if __name__ == "__main__":
    job, out = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    torch.save(
        {name: update(job, case, str(out.parent)) for name, case in job["cases"].items()}, out
    )
