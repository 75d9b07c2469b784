"""OpenRLHF's `AgentExecutor` as an environment. The episode's chats stand in for vLLM."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from quartet.environment.episode import Chat, Episode
from quartet_openrlhf.reward_files import logged_metrics, number
from quartet_openrlhf.stand_in.agent import MultiTurnAgentExecutor


@dataclass
class SamplingParams:
    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int = -1
    min_tokens: int = 1
    logprobs: int | None = 1
    stop: str | Sequence[str] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = False


@dataclass
class _Thread:
    chat: Chat
    tokens: list[int] = field(default_factory=list)
    actions: list[tuple[int, int]] = field(default_factory=list)
    busy: bool = False


_current_episode = contextvars.ContextVar[tuple[Episode, list[_Thread]]]("current_episode")


class _Engine:
    """Stands in for vLLM. All episodes share one instance, since an executor may keep it."""

    async def generate(
        self, ids: Sequence[int], settings: Any, multi_modal_data: Any = None
    ) -> Any:
        if (current := _current_episode.get(None)) is None or multi_modal_data:
            raise RuntimeError(
                "llm_engine takes no images, and no call from outside `execute`; for an agent "
                "behind an OpenAI server, use episode.endpoint()"
            )
        (episode, threads), ids = current, list(ids)
        policy = episode.policy
        if (settings.temperature, settings.top_p) != (policy.temperature, policy.top_p):
            raise ValueError("temperature and top_p must stay the run's, which its loss assumes")
        fitting = [t for t in threads if not t.busy and ids[: len(t.tokens)] == t.tokens]
        if not fitting:
            threads.append(_Thread(episode.chat("agent", train=False)))
        thread = max(fitting or threads[-1:], key=lambda thread: len(thread.tokens))
        stops = [settings.stop] if isinstance(settings.stop, str) else list(settings.stop or ())
        limit = settings.max_tokens or policy.max_tokens - len(ids)
        thread.busy = True
        new_ids = ids[len(thread.tokens) :]
        completion = await thread.chat.complete(new_ids, max_new_tokens=limit, stop=stops)
        thread.busy, thread.tokens = False, ids + completion.token_ids
        thread.actions.append((len(ids), len(thread.tokens)))
        text = completion.text
        for stop in stops:
            before, mark, _ = text.partition(stop)
            text = before + mark if settings.include_stop_str_in_output else before
        pairs = zip(completion.token_ids, completion.logprobs, strict=True)
        output = SimpleNamespace(
            text=text,
            token_ids=completion.token_ids,
            logprobs=[{token: SimpleNamespace(logprob=logprob)} for token, logprob in pairs],
            finish_reason="stop" if completion.stopped else "length",
        )
        return SimpleNamespace(prompt_token_ids=ids, outputs=[output])


def _trained_chat(threads: Sequence[_Thread], result: dict[str, Any]) -> Chat:
    tokens, actions = list(result["observation_tokens"]), list(map(tuple, result["action_ranges"]))
    for thread in threads:
        if thread.actions == actions and tokens[: len(thread.tokens)] == thread.tokens:
            return thread.chat
    raise ValueError(
        "observation_tokens and action_ranges must be what one conversation with llm_engine was "
        "given and sampled, with every answer in it"
    )


def as_environment(executor_class: type) -> Callable[[Episode], Coroutine[None, None, None]]:
    engine = _Engine()

    @functools.cache
    def prepared(model: str, max_length: int) -> tuple[Any, Any]:
        from quartet.pretrained import load_tokenizer

        tokenizer = load_tokenizer(model)
        if "result_queue" not in inspect.signature(executor_class).parameters:
            return executor_class(), tokenizer
        older = executor_class(max_length, max_length, engine, tokenizer, None)
        return MultiTurnAgentExecutor(older.agent_instance_cls), tokenizer

    async def run_episode(episode: Episode) -> None:
        policy, threads = episode.policy, list[_Thread]()
        executor, tokenizer = prepared(policy.name, policy.max_tokens)
        _current_episode.set((episode, threads))
        limit = policy.max_new_tokens if policy.max_new_tokens < policy.max_tokens else None
        takes_images = "images" in inspect.signature(executor.execute).parameters
        result = await executor.execute(
            prompt=episode.rendered,
            label="" if episode.label is None else episode.label,
            sampling_params=SamplingParams(limit, policy.temperature, policy.top_p),
            max_length=policy.max_tokens,
            hf_tokenizer=tokenizer,
            llm_engine=engine,
            **({"images": None} if takes_images else {}),
        )
        chat = _trained_chat(threads, result)
        chat.train, chat.reward = True, number(result["reward"])
        episode.log(**logged_metrics(result, chat.reward))

    return run_episode
