"""Workloads of chats and coding agents. All replies and tool calls are scripted.

SmolLM2's chat template ignores tools, so they are rendered as Qwen's template renders them.
"""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise, zip_longest
from random import Random
from typing import Any, Literal

from benchmarks.workloads.workload import (
    Message,
    Request,
    Texts,
    Workload,
    add_line_numbers,
    make_message,
    make_question,
)

_CHAT_INSTRUCTIONS = (
    "You are a research assistant. Answer precisely, in plain prose. Quote the user's documents "
    "where they are relevant, and say so when they do not contain the answer."
)
_AGENT_INSTRUCTIONS = (
    "You are a coding agent that works in the user's repository. Read the relevant code before you "
    "change it, and follow the conventions that you find there. Make the smallest change that "
    "solves the problem, and run the tests afterwards. Do not commit unless you are asked to. If a "
    "request is ambiguous, ask one question instead of guessing. Keep your replies short, and "
    "refer to code by its path and line number."
)
_TASKS = (
    "Users report that {} mishandles empty input. Find the cause and fix it.",
    "Review the error handling in {}, and add a comment wherever it is unclear.",
    "Is there any dead code in {}? Mark what you find, but do not delete it yet.",
    "We are adding type annotations. Start with {}, and tell me what is hard to annotate.",
)
_NUM_CHATS, _NUM_CHAT_TURNS = 3, 10
_NUM_SESSIONS, _NUM_SESSION_TASKS = 4, 5


def _generate_timestamps(rng: Random) -> Iterator[str]:
    time = datetime(2026, 3, 2, 9) + timedelta(seconds=rng.randrange(10**7))
    while True:
        time += timedelta(seconds=rng.randrange(20, 300))
        yield f"Current time: {time:%Y-%m-%d %H:%M:%S}\n\n"


def _format_agent_prompt(tools: list[dict[str, Any]]) -> str:
    definitions = "\n".join(map(json.dumps, tools))
    return f"{_AGENT_INSTRUCTIONS}\n\n# Tools\n\n<tools>\n{definitions}\n</tools>"


def _add_replies(session: list[Request]) -> list[Request]:
    """Each request ends with the reply to the previous one, and one more message."""
    pairs = pairwise(session)
    replied = [replace(first, reply=second.messages[-2]["content"]) for first, second in pairs]
    return [*replied, session[-1]]


def _interleave_requests(sessions: list[list[Request]]) -> list[Request]:
    turns = zip_longest(*map(_add_replies, sessions))
    return [request for turn in turns for request in turn if request]


def _make_chat(texts: Texts, index: int, rng: Random, *, has_document: bool) -> list[Message]:
    """User and assistant messages in turn. A reply has about 800 characters of a long file."""
    files = list(texts.long_files.values())
    document, replies = files[index], textwrap.wrap(files[-1 - index], 800)
    messages = []
    for turn, reply in enumerate(replies[:_NUM_CHAT_TURNS]):
        attachment = f"{document}\n" if has_document and turn == 0 else ""
        question = make_message("user", attachment + make_question(reply, rng))
        messages += [question, make_message("assistant", reply)]
    return messages


def make_timestamp_workload(texts: Texts, rng: Random, *, has_document: bool) -> Workload:
    """The system prompt starts with the time. Requests are measured from turn 3."""
    chats = []
    for index in range(_NUM_CHATS):
        messages = _make_chat(texts, index, rng, has_document=has_document)
        requests: list[Request] = []
        for end, time in zip(range(1, len(messages), 2), _generate_timestamps(rng), strict=False):
            system = make_message("system", time + _CHAT_INSTRUCTIONS)
            requests.append(Request([system, *messages[:end]], is_measured=len(requests) >= 2))
        chats.append(requests)
    return Workload(_interleave_requests(chats))


def make_chat_compaction_workload(texts: Texts, rng: Random) -> Workload:
    """In the last turn, a summary replaces all but the four latest exchanges."""
    system, chats = make_message("system", _CHAT_INSTRUCTIONS), []
    for index in range(_NUM_CHATS):
        *messages, _ = _make_chat(texts, index, rng, has_document=False)
        ends = range(1, len(messages), 2)
        requests = [Request([system, *messages[:end]], is_measured=False) for end in ends]
        topics = "; ".join(message["content"][:40] for message in messages[1:-9:2])
        summary = make_message("user", f"Summary of the conversation so far: {topics}.")
        chats.append([*requests, Request([system, summary, *messages[-9:]])])
    return Workload(_interleave_requests(chats))


def make_tool_order_workload(texts: Texts, rng: Random) -> Workload:
    """Twenty single requests, which are measured from the second."""
    requests = []
    for index in range(20):
        system = _format_agent_prompt(rng.sample(texts.tools, len(texts.tools)))
        task = rng.choice(_TASKS).format(rng.choice(list(texts.source_files)))
        messages = [make_message("system", system), make_message("user", task)]
        requests.append(Request(messages, is_measured=index > 0))
    return Workload(requests)


def _make_tool_exchange(name: str, output: str, **arguments: object) -> list[Message]:
    call = json.dumps({"name": name, "arguments": arguments})
    return [
        make_message("assistant", f"<tool_call>\n{call}\n</tool_call>"),
        make_message("tool", output),
    ]


def _run_task(files: dict[str, str], path: str, rng: Random) -> Iterator[list[Message]]:
    """The messages that precede each request: search, read, edit and test. It edits `files`."""
    yield [make_message("user", rng.choice(_TASKS).format(path))]
    lines = files[path].splitlines(keepends=True)
    indices = [index for index, line in enumerate(lines) if line.lstrip().startswith("def ")]
    matches = "".join(f"{path}:{index + 1}:{lines[index]}" for index in indices)
    yield _make_tool_exchange("search_code", matches, pattern=r"^\s*def ", glob=path)
    yield _make_tool_exchange("read_file", add_line_numbers(files[path]), path=path)
    index = rng.choice(indices)
    old_string = lines[index]
    lines[index] = f"# TODO: check the arguments (ticket {rng.randrange(1000)}).\n{old_string}"
    files[path] = "".join(lines)
    edit = {"path": path, "old_string": old_string, "new_string": lines[index]}
    yield _make_tool_exchange("edit_file", f"Edited {path} at line {index + 1}.", **edit)
    result = f"{rng.randrange(20, 90)} passed in {rng.uniform(0.1, 9):.2f}s"
    yield _make_tool_exchange("run_tests", result, targets=[f"tests/test_{path}"])


def _make_session(texts: Texts, rng: Random, clock: Literal["task", "session"]) -> list[Request]:
    """Only the first request after a compaction is marked as measured."""
    files, instructions = dict(texts.source_files), _format_agent_prompt(texts.tools)
    timestamps = _generate_timestamps(rng)
    time = next(timestamps)
    paths = rng.choices(list(files), k=_NUM_SESSION_TASKS)
    history: list[Message] = []
    requests, last_task_start = [], 0
    for index, path in enumerate(paths):
        time = next(timestamps) if clock == "task" else time
        num_characters = sum(len(message["content"]) for message in history)
        is_compacted = num_characters > texts.max_history_characters
        if is_compacted:
            summary = f"Summary of the session so far: we edited {', '.join(paths[: index - 1])}."
            history = [make_message("user", summary), *history[last_task_start:]]
        last_task_start = len(history)
        for messages in _run_task(files, path, rng):
            history += messages
            system = make_message("system", time + instructions)
            requests.append(Request([system, *history], is_measured=is_compacted))
            is_compacted = False
        history.append(make_message("assistant", f"I added a comment to {path}. The tests pass."))
    return requests


def make_agent_compaction_workload(texts: Texts, rng: Random) -> Workload:
    """Two sessions with a constant system prompt. A compaction keeps the latest task."""
    sessions = [_make_session(texts, rng, "session") for _ in range(2)]
    return Workload(_interleave_requests(sessions))


def make_agent_trace(texts: Texts, rng: Random, clock: Literal["task", "session"]) -> Workload:
    """Sessions in checkouts of one repository. The time changes for each task or each session."""
    sessions = [_make_session(texts, rng, clock) for _ in range(_NUM_SESSIONS)]
    requests = _interleave_requests(sessions)
    return Workload([replace(request, is_measured=True) for request in requests])
