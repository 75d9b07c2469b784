"""The table of one workload."""

from quartet_coordinator.sizing.hardware import this_machine

PHASES = ("sample", "score", "train", "sync")


def forward_flops(job, response_tokens):
    """One pass over a step's work, with each prompt computed once."""
    prompt, sequences = job["prompt_tokens"], job["prompts"] * job["samples"]
    tokens = job["prompts"] * prompt + sequences * (response_tokens - 1)
    keys = job["prompts"] * prompt**2 / 2 + sequences * (response_tokens - 1) * (
        prompt + response_tokens / 2
    )
    products = job["layer_weights"] * tokens + job["head_weights"] * sequences * response_tokens
    return 2 * products + 4 * job["attention_width"] * keys


def step_flops(job, response_tokens):
    passes = 1 + bool(job["kl_coef"]) + 3  # sampling, the reference, forward and backward
    scored = job["prompts"] * job["samples"] * (job["prompt_tokens"] + response_tokens)
    return passes * forward_flops(job, response_tokens) + 2 * job["reward_weights"] * scored


def print_trainer(job, ours):
    """This comes before the peers run, so that a benchmark that is cut short still gives it."""
    training = (
        3 * forward_flops(job, ours.median("response_length/mean")) / ours.median("time/train")
    )
    hardware, _ = this_machine()
    # Model FLOPs utilisation counts no recomputation, and is of the maker's peak.
    mfu = f"; MFU {training / hardware.flops:.1%}" if hardware.cuda and hardware.flops else ""
    print(
        f"\n{job['name']}: {job['prompts']} prompts of {job['prompt_tokens']:.0f} tokens x "
        f"{job['samples']} samples; matmul peak {job['peak'] / 1e9:,.0f} GFLOP/s\n\n"
        f"Quartet's step: {ours.step:.2f} s on {hardware.name}. Its trainer: "
        f"{training / 1e9:,.0f} GFLOP/s, {training / job['peak']:.0%} of the peak{mfu}. "
        f"Its sampler is within {ours.median('logprob_gap/mean'):.4f} nats of the trainer.\n",
        flush=True,
    )


def print_workload(job, results, services_seconds):
    ours = results["Quartet"]
    columns = [
        "system",
        "step s (range)",
        "ratio",
        *PHASES,
        "length",
        "of peak",
        "start s",
        "PSS GiB",
    ]
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    for name, result in results.items():
        seconds = [row["time/step"] for row in result.rows]
        length = result.median("response_length/mean")
        cells = [
            name,
            f"{result.step:.2f} ({min(seconds):.2f}-{max(seconds):.2f})",
            f"{result.step / ours.step:.2f}",
            *(f"{result.median(f'time/{phase}'):.2f}" for phase in PHASES),
            f"{length:.1f}",
            f"{step_flops(job, length) / result.step / job['peak']:.0%}",
            f"{result.first_step_end - result.first_step:.1f} / {result.first_step_end:.1f}",
            f"{result.memory / 2**30:.2f}"
            + (f" + {result.gpu_memory / 2**30:.1f} GPU" if result.gpu_memory else ""),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    boundaries = services_seconds + ours.median("time/sync")
    print(
        f"\ngRPC, coordination and weight sync: at most {boundaries / ours.step:.1%} of a step.",
        flush=True,
    )
