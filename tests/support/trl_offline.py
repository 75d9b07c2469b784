"""One step of TRL's offline trainers. It runs in TRL's own environment: CASES.json OUT.pt."""

import importlib
import json
import sys
from pathlib import Path

import torch
import transformers
from datasets import Dataset


def first_step(case, folder):
    module = importlib.import_module(
        "trl.experimental.orpo" if case["trainer"] == "ORPO" else "trl"
    )
    config = getattr(module, f"{case['trainer']}Config")(
        output_dir=folder,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=len(case["rows"]),
        max_steps=1,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **case["settings"],
    )
    extra = {"processing_class": transformers.AutoTokenizer.from_pretrained(case["model"])}
    if case["trainer"] in ("DPO", "KTO"):
        extra["ref_model"] = transformers.AutoModelForCausalLM.from_pretrained(case["reference"])
    trainer = getattr(module, f"{case['trainer']}Trainer")(
        case["model"], args=config, train_dataset=Dataset.from_list(case["rows"]), **extra
    )
    trainer.train()
    moments = {
        name: trainer.optimizer.state[p]["exp_avg"] for name, p in trainer.model.named_parameters()
    }
    return {"loss": trainer.state.log_history[0]["loss"], "moments": moments}


if __name__ == "__main__":
    cases, out = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    torch.save({name: first_step(case, str(out.parent)) for name, case in cases.items()}, out)
