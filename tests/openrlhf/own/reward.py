import torch
from openrlhf.utils import extract_boxed_answer


def reward_func(queries, prompts, labels, **kwargs):
    (query,), (prompt,) = queries, prompts
    assert prompt.startswith("Q ") and query.startswith(prompt) and not extract_boxed_answer(prompt)
    odd = torch.tensor([len(query[len(prompt) :].removesuffix("</s>").removesuffix("<end>")) % 2])
    return {"rewards": 10.0 + odd, "scores": odd, "extra_logs": {"label": labels, "text": "a"}}
