"""KL from full prefill if a passage matches through excerpt chunks, and if it is stored whole.

A second run resumes from RESULTS.jsonl. From the repository's root:
python -m benchmarks.excerpts MODEL NUM_CASES CASES.jsonl RESULTS.jsonl
"""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np

from kvblend.bench.answers import AnswerGenerator, build_forced_request, compute_mean_kl
from kvblend.bench.cases import Case, read_cases
from kvblend.bench.intervals import bootstrap_mean_interval, bootstrap_ratio_interval
from kvblend.bench.isolation import complete_in_isolation
from kvblend.bench.methods import STOCK, parse_methods
from kvblend.bench.options import DEFAULT_INSTRUCTION
from kvblend.bench.prompts import build_case_prompt
from kvblend.bench.results import Trial
from kvblend.bench.run import DEFAULT_SETTINGS
from kvblend.bench.table import format_estimate, format_table
from kvblend.clients.offline import CompletionRequest, Driver, start_vllm
from kvblend.config import Options, Settings, parse_config

METHODS = parse_methods("fast,balanced")
# Each storage is a tenant. A file starts with other text, so its whole chunk does not match.
FILE_PREFIXES = {"whole": "", "excerpts": "The article below is one of a series.\n\n"}
ENGINE_ARGUMENTS = {"dtype": "float32", "enforce_eager": True, "block_size": 32}
NUM_ANSWER_TOKENS = 14

type Trials = dict[str, dict[str, Trial]]  # of one case, by method and storage


def store_passages(driver: Driver, case: Case, storage: str) -> None:
    options = Options(store=True, excerpts=storage == "excerpts")
    texts = [FILE_PREFIXES[storage] + passage for passage in case.passages]
    documents = [driver.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    driver.complete([CompletionRequest(each, options, cache_salt=storage) for each in documents])


def measure_case(driver: Driver, case: Case) -> Trials:
    answers = AnswerGenerator(driver, NUM_ANSWER_TOKENS, is_single_line=True)
    prompt = build_case_prompt(driver, case, "plain", DEFAULT_INSTRUCTION)
    (stock,) = driver.complete([answers.build_request(prompt, METHODS[STOCK])])
    stock = answers.truncate_answer(stock)
    trials: Trials = {method: {} for method in METHODS if method != STOCK}
    for storage in FILE_PREFIXES:
        store_passages(driver, case, storage)
        for method in trials:
            # `explain` blends even if earlier blends have not paid.
            options = msgspec.structs.replace(METHODS[method], explain=True)
            request = replace(build_forced_request(prompt, options, stock), cache_salt=storage)
            (forced,) = complete_in_isolation(driver, [request])
            usage = msgspec.structs.replace(forced.usage, explanation=None)
            kl = compute_mean_kl(stock, forced)
            trials[method][storage] = Trial(forced.first_token_seconds, usage, kl=kl)
    return trials


def format_rows(method: str, all_trials: list[Trials]) -> list[dict[str, str]]:
    """Over the cases that were blended with both storages."""
    pairs = [trials[method] for trials in all_trials]
    pairs = [pair for pair in pairs if all(trial.usage.matched_tokens for trial in pair.values())]
    kl_values = {storage: [pair[storage].kl for pair in pairs] for storage in FILE_PREFIXES}
    rows = []
    for storage, values in kl_values.items():
        usages = [pair[storage].usage for pair in pairs]
        num_prompt_tokens = sum(usage.prompt_tokens for usage in usages)
        num_matched_tokens = sum(usage.matched_tokens for usage in usages)
        num_recomputed_tokens = sum(usage.recomputed_tokens for usage in usages)
        ratio = fmean(values) / fmean(kl_values["whole"])
        ratio_interval = bootstrap_ratio_interval(values, kl_values["whole"], np.mean)
        rows.append(
            {
                "method": method,
                "storage": storage,
                "cases": f"{len(pairs)} of {len(all_trials)}",
                "matched": f"{num_matched_tokens / num_prompt_tokens:.0%}",
                "recomputed": f"{num_recomputed_tokens / num_matched_tokens:.0%}",
                "KL": format_estimate(fmean(values), bootstrap_mean_interval(values), ".4f"),
                "ratio": format_estimate(ratio, ratio_interval, ".2f"),
            }
        )
    return rows


def main(model: str, num_cases: int, case_path: Path, result_path: Path) -> None:
    result_path.touch()
    all_trials = msgspec.json.Decoder(Trials).decode_lines(result_path.read_bytes())
    if cases := read_cases(case_path)[len(all_trials) : num_cases]:
        settings = parse_config(Settings, DEFAULT_SETTINGS)
        with closing(start_vllm(model, settings, ENGINE_ARGUMENTS, scoring=True)) as driver:
            for case in cases:
                all_trials.append(measure_case(driver, case))
                with result_path.open("ab") as file:
                    file.write(msgspec.json.encode(all_trials[-1]) + b"\n")
    rows = [row for method in all_trials[0] for row in format_rows(method, all_trials[:num_cases])]
    print(format_table(rows))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4]))
