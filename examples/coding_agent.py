"""A coding agent's requests, with the `openai` package. They have no kvblend option.

vllm serve MODEL --kv-transfer-config '{"kv_connector":"KVBlendConnector","kv_role":"kv_both"}'
python examples/coding_agent.py [FILE ...]

The system prompt starts with the time, so vLLM's prefix cache misses in every turn. Each turn reads
one file, with line numbers, and asks about it. Before the last turn, the history is compacted.

The questions, the tool calls and the summary are scripted, because a 135M model cannot choose tool
calls reliably. The file reads, the answers and the token counts are real; expect poor answers
from a model of that size.
"""

import argparse
import json
import os
import time
from datetime import datetime
from pathlib import Path

from openai import OpenAI

EXAMPLES_DIRECTORY = Path(__file__).parent
DEFAULT_FILES = ["blend_transformers.py", "blend_summarize.py", "blend_qa.py", "two_replicas.sh"]
NUM_KEPT_TURNS = 2  # by a compaction


def make_system_message(tools):
    """SmolLM2's chat template ignores the `tools` parameter, so the definitions are text."""
    definitions = "\n".join(map(json.dumps, tools))
    content = (
        f"Current time: {datetime.now().isoformat(' ', 'milliseconds')}\n\n"
        "You are a coding agent. Read a file before you answer a question about it.\n\n"
        f"<tools>\n{definitions}\n</tools>"
    )
    return {"role": "system", "content": content}


def read_file(path):
    """With line numbers, as from `cat -n`."""
    lines = path.read_text("utf-8", errors="replace").splitlines()
    return "".join(f"{number:6}\t{line}\n" for number, line in enumerate(lines, start=1))


def make_read_messages(path):
    """The user's question, a scripted call of `read_file`, and its result."""
    call = json.dumps({"name": "read_file", "arguments": {"path": path.name}})
    result = f"The result of read_file:\n\n{read_file(path)}"
    return [
        {"role": "user", "content": f"What does {path.name} do?"},
        {"role": "assistant", "content": f"<tool_call>\n{call}\n</tool_call>"},
        {
            "role": "user",
            "content": f"{result}\nExplain in plain English what this program is for.",
        },
    ]


def compact_history(turns, paths):
    """Replace all but the latest turns by a scripted summary."""
    names = ", ".join(path.name for path in paths)
    summary = [
        {"role": "user", "content": f"Summary of the session so far: we discussed {names}."},
        {"role": "assistant", "content": "Understood."},
    ]
    return [summary, *turns[-NUM_KEPT_TURNS:]]


def format_usage(response):
    """A server with kvblend adds its usage to the response."""
    usage = (response.model_extra.get("kv_transfer_params") or {}).get("kvblend")
    if not usage:
        return "the response has no kvblend counts"
    counts = "matched {matched_tokens} of {prompt_tokens} tokens, recomputed {recomputed_tokens}"
    encoded = f", encoded {usage['encoded_tokens']}" if usage.get("encoded_tokens") else ""
    reason = f" ({usage['reason']})" if "reason" in usage else ""
    return counts.format_map(usage) + encoded + reason


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_paths = [EXAMPLES_DIRECTORY / name for name in DEFAULT_FILES]
    parser.add_argument("files", nargs="*", type=Path, default=default_paths)
    parser.add_argument("--url", default="http://localhost:8000")
    parser.add_argument(
        "--delay",
        type=float,
        default=5,
        help="seconds between turns, in which an idle server encodes what it has learned",
    )
    arguments = parser.parse_args()
    for path in arguments.files:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    tools = json.loads((EXAMPLES_DIRECTORY / "inputs" / "tools.json").read_bytes())
    client = OpenAI(base_url=f"{arguments.url}/v1", api_key=os.getenv("VLLM_API_KEY", "unused"))
    model = client.models.list().data[0].id

    def run_turn(label, turns):
        """Send the history, and append the model's answer to its last turn."""
        history = [message for turn in turns for message in turn]
        response = client.chat.completions.create(
            model=model,
            messages=[make_system_message(tools), *history],
            temperature=0,
            max_tokens=32,
        )
        answer = response.choices[0].message.content
        turns[-1].append({"role": "assistant", "content": answer})
        print(f"{label}: {format_usage(response)}\n  {' '.join(answer.split())}", flush=True)

    turns = []
    for number, path in enumerate(arguments.files, start=1):
        turns.append(make_read_messages(path))
        run_turn(f"Turn {number}, {path.name}", turns)
        time.sleep(arguments.delay)
    question = {"role": "user", "content": f"Which options does {arguments.files[-1].name} have?"}
    run_turn("After compaction", [*compact_history(turns, arguments.files), [question]])


if __name__ == "__main__":
    main()
