"""Building the chat prompt of a case, in each layout."""

from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq

from kvblend.bench.cases import Case
from kvblend.bench.options import Layout
from kvblend.clients.offline import Driver, Message
from kvblend.utils import cdiv

_SYSTEM_PROMPT = "Answer the question from the passages."
_NUM_TAIL_RULES = 24  # about 500 tokens
_RULES = (
    "Use only what the passages say, and add nothing that you happen to know from elsewhere.",
    "Where two passages disagree, prefer the one that is more specific about the matter.",
    "Copy names, dates and numbers exactly as they are written, and do not convert units.",
    "Do not repeat the question, and do not explain how you arrived at the answer.",
    "Some passages have nothing to do with the question, and those are to be passed over.",
    "Write plain text, without lists, headings, quotation marks or any other formatting.",
)


@dataclass(frozen=True)
class CasePrompt:
    token_ids: list[int]
    previous_turn_token_ids: list[int] | None  # the preceding request of a multi-turn chat
    num_trailing_tokens: int  # after the last passage


def build_case_prompt(
    driver: Driver, case: Case, layout: Layout, instruction: str, first_answer: str | None = None
) -> CasePrompt:
    """`first_answer` is as for `build_messages`."""
    messages, answer_prefix = build_messages(case, layout, instruction, first_answer)
    prefix_token_ids = driver.tokenizer.encode(answer_prefix, add_special_tokens=False)
    previous_turn = driver.apply_chat_template(messages[:2]) if layout == "multi-turn" else None
    token_ids = driver.apply_chat_template(messages)
    placeholder_case = replace(case, passages=("-",) * len(case.passages))
    placeholder_messages, _ = build_messages(placeholder_case, layout, instruction, first_answer)
    placeholder_token_ids = driver.apply_chat_template(placeholder_messages)
    is_equal = map(eq, reversed(token_ids), reversed(placeholder_token_ids), strict=False)
    num_trailing_tokens = sum(takewhile(bool, is_equal)) + len(prefix_token_ids)
    return CasePrompt(token_ids + prefix_token_ids, previous_turn, num_trailing_tokens)


def build_messages(
    case: Case, layout: Layout, instruction: str, first_answer: str | None = None
) -> tuple[list[Message], str]:
    """The chat, and the text that starts the assistant's reply.

    For a case with a `first_question`, this is the first turn if `first_answer` is None, and
    otherwise the follow-up, with `first_answer` in its history.
    """
    passages = [f"{passage}\n\n" for passage in case.passages]
    context, question = "".join(passages), f"Question: {case.first_question or case.question}\n"
    messages, answer_prefix = [Message("system", _SYSTEM_PROMPT)], "Answer:"
    match layout:
        case "plain":
            text = context + question + instruction
        case "question-first":
            text = f"{question}\n{context}{instruction}"
        case "long-tail":
            rules = (
                f"Rule {index + 1}: {_RULES[index % len(_RULES)]}\n"
                for index in range(_NUM_TAIL_RULES)
            )
            text = f"{context}{question}\n{''.join(rules)}\n{instruction}"
        case "summary":
            messages = [Message("system", "You write short summaries.")]
            answer_prefix = "Summary:"
            text = f"{context}Summarise the passages above in a few sentences."
        case "multi-turn":
            midpoint = cdiv(len(passages), 2)
            first_question = "Question: Is any of these passages about cooking?\n"
            messages.append(
                Message("user", "".join(passages[:midpoint]) + first_question + instruction)
            )
            messages.append(Message("assistant", "Answer: No."))
            text = "".join(passages[midpoint:]) + question + instruction
    messages.append(Message("user", text))
    if first_answer is not None:
        messages.append(Message("assistant", f"{answer_prefix} {first_answer}"))
        messages.append(Message("user", f"Question: {case.question}\n{instruction}"))
    return messages, answer_prefix
