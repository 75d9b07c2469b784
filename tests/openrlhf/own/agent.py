import torch
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor


class Twice(AgentInstanceBase):
    def __init__(self):
        self.said = []

    async def reset(self, states, **kwargs):
        self.opening = f"{states['observation']} is {states['label']}?"
        return {"observation": self.opening}

    async def step(self, states, **kwargs):
        assert states["observation_text"] == self.opening + "".join(f"{a}!" for a in self.said)
        self.said.append(states["action_text"])
        return {
            "rewards": torch.tensor([1.0]),
            "environment_feedback": "!",
            "done": len(self.said) == 2,
            "sampling_params": states["sampling_params"],
            "extra_logs": {"turns": torch.tensor(len(self.said))},
        }


class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(Twice)
