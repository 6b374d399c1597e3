"""Prompts for a question-answering set that share one pool of passages, in shuffled order."""

import random
from itertools import accumulate

NUM_PASSAGE_TOKENS = 900


def make_prompts(cases, tokenizer):
    """Returns the passages, one with the answer of each case, and a prompt for each case."""
    passages = [
        next(passage for passage in case.passages if case.answers[0] in passage) for case in cases
    ]
    prompts = []
    for index, case in enumerate(cases):
        generator = random.Random(index)
        others = sorted(set(passages) - {passages[index]})
        ranked = [passages[index], *generator.sample(others, len(others))]
        totals = accumulate(len(tokenizer.encode(passage)) for passage in ranked)
        count = min(len(ranked), 1 + sum(total < NUM_PASSAGE_TOKENS for total in totals))
        question = f"Question: {case.question}\nAnswer, and explain what the passage says about it."
        text = "\n\n".join([*generator.sample(ranked[:count], count), question])
        messages = [{"role": "user", "content": text}]
        prompts.append(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        )
    return [tokenizer.encode(passage) for passage in dict.fromkeys(passages)], prompts
