"""Question answering with full prefill and with blending, scored by F1.

python examples/blend_qa.py [CASES] [--model MODEL] [--limit N]

CASES is in the CacheBlend repository's format, a JSON list of {"ctxs": [{"title", "text"}],
"question", "answers"}, or is JSONL with "passages". For reliable measurements, use `kvblend bench`.
"""

import argparse
from pathlib import Path
from statistics import fmean

import blend

from kvblend.bench.cases import read_cases
from kvblend.bench.metrics import score
from kvblend.errors import KVBlendError

INPUT_DIRECTORY = Path(__file__).with_name("inputs")


def run_cases(description, default_cases, template, metric, max_tokens):
    """`template` is formatted with the case's question, and appended to its passages."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="?", type=Path, default=default_cases)
    parser.add_argument("--model", default=blend.MODEL)
    parser.add_argument("--limit", type=int, default=10)
    arguments = parser.parse_args()
    try:
        cases = read_cases(arguments.cases)[: arguments.limit]
    except KVBlendError as error:
        parser.error(str(error))
    llm = blend.start_engine(arguments.model)
    scores = []
    for case in cases:
        blend.store_documents(llm, case.passages)  # a stored passage is not computed again
        print(case.question)
        instruction = template.format(case.question)
        answers = blend.compare_answers(llm, case.passages, instruction, max_tokens)
        if case.answers:
            scores.append([score(metric, answer, case.answers) for answer in answers])
    if scores:
        full, blended = map(fmean, zip(*scores, strict=True))
        print(f"Mean {metric.upper()}: {full:.2f} with full prefill, {blended:.2f} blended")


def main():
    template = "Question: {}\nAnswer from the text above, with a few words only."
    run_cases(__doc__, INPUT_DIRECTORY / "qa.json", template, "f1", max_tokens=24)


if __name__ == "__main__":
    main()
