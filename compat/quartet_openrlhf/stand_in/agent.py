"""`openrlhf.utils.agent`."""

import dataclasses
from typing import Any

from quartet_openrlhf.reward_files import number


class AgentInstanceBase:
    async def reset(self, states: dict[str, Any], **_: Any) -> dict[str, Any]:
        return states

    async def step(self, states: dict[str, Any], **_: Any) -> dict[str, Any]:
        raise NotImplementedError("an agent needs a `step`")


class AgentExecutorBase:
    """Until OpenRLHF v0.9.0, this class took the agent's class and ran the agent itself."""

    def __init__(self, agent_instance_cls: Any = None, *_: Any, **__: Any) -> None:
        self.agent_instance_cls = agent_instance_cls


class SingleTurnAgentExecutor(AgentExecutorBase):
    def __init__(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("for one turn, give the reward file or URL as [[rewards]]")


class MultiTurnAgentExecutor(AgentExecutorBase):
    async def execute(
        self,
        prompt: str,
        label: Any,
        sampling_params: Any,
        max_length: int,
        hf_tokenizer: Any,
        llm_engine: Any,
        images: Any = None,
    ) -> dict[str, Any]:
        agent, settings = self.agent_instance_cls(), sampling_params
        text = (await agent.reset({"observation": prompt, "label": label}))["observation"]
        tokens = hf_tokenizer.encode(text, add_special_tokens=False)
        if len(tokens) > (max_prompt := max(1, max_length - (settings.max_tokens or 1))):
            text = hf_tokenizer.decode(tokens := tokens[-max_prompt:])
        actions, total, step = [], 0.0, dict[str, Any]()
        while len(tokens) < max_length and not step.get("done"):
            settings = dataclasses.replace(settings, max_tokens=max_length - len(tokens))
            (answer,) = (await llm_engine.generate(tokens, settings)).outputs
            actions.append((len(tokens), len(tokens) + len(answer.token_ids)))
            states = {"observation_text": text, "action_text": answer.text, "label": label}
            step = await agent.step(states | {"sampling_params": settings})
            if step.get("environment_images"):
                raise NotImplementedError("an environment takes no images")
            total += number(step["rewards"])
            feedback = step["environment_feedback"]
            text += answer.text + feedback
            tokens += answer.token_ids + hf_tokenizer.encode(feedback, add_special_tokens=False)
            settings = step.get("sampling_params") or settings
        return {
            "prompt": prompt,
            "label": label,
            "observation_tokens": tokens,
            "action_ranges": actions,
            "rollout_log_probs": None,
            "reward": total,
            "scores": step.get("scores", total),
            "extra_logs": step.get("extra_logs", {}),
        }
