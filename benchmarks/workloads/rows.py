"""The table's rows: each workload's name, target and parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

from benchmarks.workloads import conversations, retrieval
from benchmarks.workloads.workload import Texts, Workload

type WorkloadFactory = Callable[[Texts, Random], Workload]


@dataclass(frozen=True)
class Row:
    target: str
    make_workload: WorkloadFactory


def _make_splitter_row(
    files: str, make_splitter: Callable[[int, int], retrieval.Splitter], size: int, overlap: int
) -> Row:
    """`files` is a field of `Texts`."""

    def make_workload(texts: Texts, rng: Random) -> Workload:
        split = make_splitter(size, overlap)
        return retrieval.make_splitter_workload(getattr(texts, files), split, rng)

    return Row("75%", make_workload)


def _make_edit_row(files: str, edit: Callable[[str, str], str], new_text: str) -> Row:
    """`files` is a field of `Texts`."""

    def make_workload(texts: Texts, rng: Random) -> Workload:
        return retrieval.make_edit_workload(
            getattr(texts, files), lambda text: edit(text, new_text), rng
        )

    return Row("80%", make_workload)


_LANGCHAIN, _LLAMAINDEX = retrieval.make_langchain_splitter, retrieval.make_llamaindex_splitter
_TRACE_TARGET = "0.35 of stock"

ROWS = {
    "langchain-corpus": _make_splitter_row("corpus", _LANGCHAIN, 500, 50),
    "langchain-long": _make_splitter_row("long_files", _LANGCHAIN, 1000, 200),
    "llamaindex-corpus": _make_splitter_row("corpus", _LLAMAINDEX, 128, 20),
    "llamaindex-long": _make_splitter_row("long_files", _LLAMAINDEX, 1024, 200),
    "json-escaped": Row(
        "85%", partial(retrieval.make_reformatted_workload, format_files=retrieval.format_as_json)
    ),
    "flattened": Row(
        "85%", partial(retrieval.make_reformatted_workload, format_files=retrieval.format_as_lines)
    ),
    "insert-prose": _make_edit_row("long_files", retrieval.insert_line, "Last revised in March."),
    "insert-code": _make_edit_row("source_files", retrieval.insert_line, "import logging"),
    "edit-prose": _make_edit_row("long_files", retrieval.edit_midway, "in most cases"),
    "edit-code": _make_edit_row("source_files", retrieval.edit_midway, "new_value"),
    "numbered-warmed": Row("85%", partial(retrieval.make_numbered_workload, is_warmed=True)),
    "numbered-cold": Row("85%", partial(retrieval.make_numbered_workload, is_warmed=False)),
    "timestamp-document": Row(
        "90%", partial(conversations.make_timestamp_workload, has_document=True)
    ),
    "timestamp-chat": Row(
        "90%", partial(conversations.make_timestamp_workload, has_document=False)
    ),
    "compaction-chat": Row("70%", conversations.make_chat_compaction_workload),
    "compaction-agent": Row("70%", conversations.make_agent_compaction_workload),
    "tool-order": Row("85%", conversations.make_tool_order_workload),
    "rag-warmed": Row(_TRACE_TARGET, partial(retrieval.make_rag_trace, is_warmed=True)),
    "rag-cold": Row(_TRACE_TARGET, partial(retrieval.make_rag_trace, is_warmed=False)),
    "agent-task-time": Row(_TRACE_TARGET, partial(conversations.make_agent_trace, clock="task")),
    "agent-session-time": Row(
        _TRACE_TARGET, partial(conversations.make_agent_trace, clock="session")
    ),
}
