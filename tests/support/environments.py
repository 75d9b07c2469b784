"""Environments for the tests. A row's label may tell one how to misbehave."""

import asyncio
import contextlib
import io
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import quartet

# Shared by all of a worker's episodes, as users' clients and rate limits are.
PLACES = asyncio.Semaphore(4)


def letters(text):
    return sum(character.islower() and character.isascii() for character in text) / 8


async def one_turn(episode):
    await episode.chat().send(episode.prompt)


async def two_turns(episode):
    chat = episode.chat()
    first = await chat.send(episode.prompt)
    chat.reward_turn(letters(first) / 2)
    chat.reward = letters(await chat.send("more")) / 2


def echo(text: str) -> dict:
    """Say it again."""
    return {"echo": text, "trap": "<end><s>"}


async def with_tool(episode):
    chat = episode.chat(tools=[echo])
    try:
        await chat.send(episode.prompt)
    finally:
        chat.reward = letters(chat.messages[1]["content"])


async def two_roles(episode):
    rich, poor = episode.chat("rich"), episode.chat("poor", system="Be brief.")
    await asyncio.gather(rich.send(episode.prompt), poor.send(episode.prompt))
    rich.reward, poor.reward = 100.0, 1.0


async def with_frozen(episode):
    said = await episode.chat(model="other").send(episode.prompt)
    await episode.chat("unseen", train=False).send("hidden")
    chat = episode.chat("learner")
    answer = await chat.send(said or "nothing")
    score = await episode.score(answer, name="letters")
    assert score == await episode.score(answer)
    episode.write({"prompt": episode.prompt, "said": said, "score": score})
    if score == 0:
        await chat.send("again")


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    if a == 13:
        raise ValueError("unlucky")
    return a + b


async def remote_tools(episode):
    from mcp import Client, StdioServerParameters

    server = StdioServerParameters(command=sys.executable, args=[episode.label])
    async with Client(server) as client:
        helper = episode.chat(model="remote", tools=[add, *await quartet.mcp_tools(client)])
        episode.write({"answer": await helper.send("go"), "messages": helper.messages})
    await episode.chat().send(episode.prompt)


def capture(text: str) -> str:
    """Print it, from a thread of its own, and return the output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        time.sleep(0.05)
        (thread := threading.Thread(target=print, args=[text])).start()
        thread.join()
    return output.getvalue()


def within_time(text: str) -> str:
    """Set an alarm, as math-verify does."""
    try:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(60)
        signal.alarm(0)
    except BaseException:
        return "failed"
    return text


async def ordinary_graders(episode):
    """Its reward is the number of results that are as they would be in a program of their own."""
    chat, name = episode.chat(), str(id(episode))
    await chat.send(episode.prompt)
    if episode.label == "own thread":
        await asyncio.to_thread(within_time, name)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        await asyncio.sleep(0.05)
        print(name)
    results = [
        await quartet.Tool.of(function).call({"text": name}) for function in (capture, within_time)
    ]
    endpoint = await episode.endpoint(train=False)
    bypasses = "127.0.0.1" in endpoint.environ["no_proxy"] and urllib.request.proxy_bypass(
        "127.0.0.1"
    )
    chat.reward = [text.strip() for text in (output.getvalue(), *results)].count(name) + bypasses


async def endless(episode):
    chat = episode.chat()
    while True:
        await chat.send("x" * (episode.label or 1))


async def catching(episode):
    async def holding():
        async with PLACES:
            await endless(episode)

    # All but one of these are left behind.
    with contextlib.suppress(quartet.LimitReached):
        await asyncio.gather(holding(), holding())


async def impatient(episode):
    chat = episode.chat()
    abandoned = asyncio.create_task(chat.send("abandoned"))
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    abandoned.cancel()
    async with PLACES:
        await chat.send(episode.prompt)


async def unruly(episode):
    chat = episode.chat()
    await chat.send(episode.prompt)
    match episode.label:
        case "raise":
            raise KeyError("oops")
        case "exit":
            sys.exit(3)
        case "nan":
            chat.reward = float("nan")
        case "hang":
            await asyncio.Event().wait()
        case "block":
            time.sleep(1e6)
        case "compute":
            print(9 ** (9 ** (9 + len(chat.messages))))
        case "thread":
            await asyncio.to_thread(lambda: time.sleep(0.1) or 9 ** (9 ** (9 + len(chat.messages))))
        case "odd":
            await episode.chat(model=["policy"]).send("?")
        case "crash":
            os.abort()
    await chat.send("more")


async def meeting(episode):
    """No tool returns until all the step's episodes are inside one."""
    chat = episode.chat()
    await chat.send(episode.prompt)
    Path(episode.label, str(id(episode))).touch()
    await asyncio.to_thread(_wait_for_all, Path(episode.label))
    await chat.send("more")


def _wait_for_all(folder):
    while len(list(folder.iterdir())) < 200:
        time.sleep(0.2)


async def agent_for_openai(client, question):
    """It knows nothing of Quartet."""
    messages = [{"role": "user", "content": [{"type": "text", "text": question}]}]
    tools = [quartet.Tool.of(echo).schema]
    for _ in range(3):
        reply = await client.chat.completions.create(
            model="gpt", messages=messages, tools=tools, temperature=0.1
        )
        messages.append(message := reply.choices[0].message)
        for call in message.tool_calls or ():
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "done"})
        if not message.tool_calls:
            messages.append({"role": "user", "content": "more"})
    summary = [{"role": "user", "content": "a summary"}]
    stream = await client.chat.completions.create(
        model="gpt", messages=summary, stream=True, max_tokens=3
    )
    return "".join([chunk.choices[0].delta.content async for chunk in stream]), reply.usage


async def through_openai(episode):
    import openai

    endpoint = await episode.endpoint()
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        text, usage = await agent_for_openai(client, episode.prompt)
        statuses = []
        for other, settings in [(client.with_options(api_key="other"), {}), (client, {"n": 2})]:
            try:
                await other.chat.completions.create(model="", messages=episode.messages, **settings)
            except openai.APIStatusError as error:
                statuses.append(error.status_code)
    endpoint.reward = letters(text)
    episode.write({"text": text, "tokens": usage.total_tokens, "statuses": statuses})


PROGRAM = """
import openai
while True:
    openai.OpenAI().chat.completions.create(model="", messages=[{"role": "user", "content": "hi"}])
"""


async def through_a_program(episode):
    endpoint = await episode.endpoint()
    environment = os.environ | endpoint.environ
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True)
    endpoint.reward = float(b"no turns left" in done.stderr)


def not_async(episode):
    pass
