"""TRL's SFT, reward and DPO trainers, with every setting that speeds up the same work."""

import transformers
import trl
from datasets import Dataset

from benchmarks.peers.common import CUDA, FOLDER, JOB, Recorder
from benchmarks.workloads import LEARNING_RATE

NAMES = {"sft": "SFT", "reward-model": "Reward", "dpo": "DPO"}


def main():
    recorder, name = Recorder(), NAMES[JOB["method"]]

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            recorder.step(0)

    config = getattr(trl, f"{name}Config")(
        output_dir=str(FOLDER),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not CUDA,
        bf16=CUDA,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=JOB["micro"],
        gradient_accumulation_steps=JOB["batch"] // JOB["micro"],
        train_sampling_strategy="sequential",
        max_length=None,
        learning_rate=LEARNING_RATE,
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_json(JOB["data"], cache_dir=str(FOLDER / "cache"))
    trainer = getattr(trl, f"{name}Trainer")(
        JOB["model"], args=config, train_dataset=rows, callbacks=[Steps()]
    )
    trl.trainer.utils.disable_dropout_in_model(trainer.model)
    trainer.train()


if __name__ == "__main__":
    main()
