from openrlhf.utils.agent import AgentExecutorBase


class AgentExecutor(AgentExecutorBase):
    async def execute(
        self, prompt, label, sampling_params, max_length, hf_tokenizer, llm_engine, images=None
    ):
        tokens, ranges = hf_tokenizer.encode(prompt), []
        # An aside, which is not trained on.
        await llm_engine.generate([7, 8], sampling_params)
        for _ in range(2):
            answer = (await llm_engine.generate(tokens, sampling_params)).outputs[0]
            assert (
                len(answer.token_ids) <= 6 and answer.logprobs[0][answer.token_ids[0]].logprob < 0
            )
            ranges.append((len(tokens), len(tokens) + len(answer.token_ids)))
            tokens = [*tokens, *answer.token_ids, 9]
        found = {"observation_tokens": tokens, "action_ranges": ranges}
        return found | {"reward": 2, "scores": None, "extra_logs": {"turns": 2}}
