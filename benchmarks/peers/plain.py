"""GRPO without a KL term in plain transformers: `generate`, then padded training."""

import torch
import transformers

from benchmarks.peers.common import CUDA, DEVICE, JOB, Recorder, make_reward
from benchmarks.workloads import LEARNING_RATE


def main():
    assert not JOB["kl_coef"] and not JOB["chat"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(JOB["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(JOB["model"], dtype=torch.float32).to(
        DEVICE
    )
    adam = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    recorder, score, size = Recorder(), make_reward(), JOB["prompts"]
    precision = torch.autocast(DEVICE, torch.bfloat16, enabled=CUDA)

    for step in range(JOB["steps"]):
        texts = [
            t for t in JOB["texts"][step * size : (step + 1) * size] for _ in range(JOB["samples"])
        ]
        prompts = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        with recorder.phase("sample"), precision:
            ids = model.generate(
                **prompts, do_sample=True, top_k=0, max_new_tokens=JOB["new_tokens"]
            )
        responses = ids[:, prompts.input_ids.shape[1] :]
        ends = responses == tokenizer.eos_token_id
        sampled = ends.cumsum(1) - ends.long() == 0
        with recorder.phase("score"):
            rewards = score(texts, tokenizer.batch_decode(responses, skip_special_tokens=True))
        rewards = torch.tensor(rewards, device=DEVICE).view(size, -1)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (
            rewards.std(1, keepdim=True) + 1e-6
        )
        weights = advantages.view(-1, 1) * sampled / sampled.sum(1, keepdim=True) / len(texts)
        mask = torch.cat([prompts.attention_mask, sampled], dim=1)

        for rows in torch.arange(len(texts)).split(JOB["peer_micro_batch"]):
            with precision:
                logits = model(
                    input_ids=ids[rows],
                    attention_mask=mask[rows],
                    position_ids=(mask[rows].cumsum(1) - 1).clamp(min=0),
                    logits_to_keep=responses.shape[1] + 1,
                    use_cache=False,
                ).logits[:, :-1]
            logprobs = logits.float().log_softmax(2).gather(2, responses[rows, :, None])[..., 0]
            (-(weights[rows] * logprobs).sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.step()
        adam.zero_grad()
        recorder.step(sampled.sum().item() / len(texts))


if __name__ == "__main__":
    main()
