"""Summarising with full prefill and with blending, scored by ROUGE-L.

python examples/blend_summarize.py [CASES] [--model MODEL] [--limit N]

CASES is as for blend_qa.py. A case's "question" says what to summarise, or is itself the text to
summarise, after solved examples in "ctxs". Its "answers" are reference summaries.
"""

from blend_qa import INPUT_DIRECTORY, run_cases


def main():
    template = "{}\n\nReply with a summary of one or two sentences."
    run_cases(__doc__, INPUT_DIRECTORY / "summaries.json", template, "rouge-l", max_tokens=64)


if __name__ == "__main__":
    main()
