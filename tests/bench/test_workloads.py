"""The suite's workloads, without an engine. A token is four characters."""

import re
import sysconfig
from pathlib import Path

import pytest

from kvblend.bench.cases import Case
from kvblend.bench.prompts import build_messages
from kvblend.bench.workloads.catalog import GENERATED_NAMES, WorkloadCatalog, parse_workloads
from kvblend.errors import ConfigError

CORPUS_DIRECTORY = Path(__file__).parents[2] / "examples" / "corpus"
PASSAGES = [
    f"{paragraph} It is entry <{path.stem}{index}>."
    for path in sorted(CORPUS_DIRECTORY.glob("*.md"))
    for index, paragraph in enumerate(path.read_text("utf-8").strip().split("\n\n")[1:])
]
CASES = [
    Case(f"qa:{index}", (PASSAGES[index - 1], passage), f"Q{index}?", (passage.split()[-1],))
    for index, passage in enumerate(PASSAGES)
]


def count_tokens(text):
    return len(text) // 4


def get_workload(name, case_sets=None, **arguments):
    return WorkloadCatalog(case_sets or {"qa": CASES}, count_tokens, **arguments).get_workload(name)


@pytest.mark.parametrize("name", GENERATED_NAMES)
def test_a_case_depends_only_on_its_index_and_the_seed(name):
    cases = get_workload(name).make_cases(5)
    assert get_workload(name).make_case(4) == cases[4] != get_workload(name, seed=1).make_case(4)
    assert len({case.passages for case in cases}) == 5
    for case in cases:
        assert 950 <= sum(map(count_tokens, case.passages)) <= 1250
        assert case.answers


def test_a_follow_up_asks_about_another_passage_after_the_first_answer():
    cases_by_question = {case.question: case for case in CASES}
    for case in get_workload("follow-up").make_cases(10):
        first, second = (
            [passage for passage in case.passages if asked.has_answer_in(passage)]
            for asked in (cases_by_question[case.first_question], case)
        )
        assert len(first) == len(second) == 1
        assert first != second
        first_turn, _ = build_messages(case, "plain", "")
        (*history, reply, follow_up), _ = build_messages(case, "plain", "", "Oslo")
        assert (history, reply.content) == (first_turn, "Answer: Oslo")
        assert case.first_question in first_turn[-1].content
        assert follow_up.content == f"Question: {case.question}\n"


def test_follow_ups_need_answers_that_are_in_passages():
    case_sets = {"qa": [Case("qa:0", tuple(PASSAGES), "Q?", ("absent from the passages",))]}
    with pytest.raises(ConfigError, match="omit follow-up"):
        get_workload("follow-up", case_sets).make_case(0)


def test_each_of_eight_passages_has_one_identifier():
    for case in get_workload("identifiers").make_cases(10):
        assert [len(re.findall(r"\b\d{6}\b", passage)) for passage in case.passages] == [1] * 8
        label = case.question.removeprefix("What is the ").removesuffix("?")
        assert re.findall(rf"{label} is (\d+)", "".join(case.passages)) == [*case.answers]


def test_revisions_differ_in_two_words():
    for case in get_workload("revisions").make_cases(10):
        word_columns = zip(*map(str.split, case.passages), strict=True)
        numbers, values = (words for words in word_columns if len(set(words)) > 1)
        assert len(set(values)) == len(case.passages) == 4
        assert case.answers == (values[numbers.index(case.question[-2])],)


def test_code_excerpts_have_their_files_line_numbers_and_the_answer():
    for case in get_workload("code").make_cases(5):
        assert len(case.passages) >= 3
        for passage in case.passages:
            heading, *numbered_lines = passage.split("\n")
            path = Path(sysconfig.get_path("stdlib"), heading.removeprefix("File: "))
            lines = path.read_text("utf-8").split("\n")
            for number, _, text in (line.partition("\t") for line in numbered_lines):
                assert text == lines[int(number) - 1].rstrip()
        names = re.search(r"(\w+)( raise| defined)?\?", case.question)
        (passage,) = (passage for passage in case.passages if f"def {names[1]}(" in passage)
        assert case.answers[0] in passage
    assert re.search(rf"\n{case.answers[0]}\t *def {names[1]}\(", passage)


def test_long_passages_are_truncated_for_generated_cases():
    case_sets = {"long": [Case("long:0", (" ".join(PASSAGES), " ".join(PASSAGES[::-1])), "Q?", ())]}
    for name in ("summary", "identifiers", "revisions"):
        passages = get_workload(name, case_sets).make_case(0).passages
        assert 400 <= sum(map(count_tokens, passages)) <= 1250


def test_timing_cases_come_from_the_set_that_is_nearest_in_length():
    long_cases = [Case(f"long:{index}", tuple(PASSAGES), "Q?", ()) for index in range(12)]
    case_sets = {"qa": CASES, "long": long_cases}
    workload = get_workload("timing-3000", case_sets)
    assert workload.name == "timing-3000:long"
    assert get_workload("timing-3000:qa", case_sets).make_case(0).name == "qa:0"
    cases = workload.make_cases()
    assert [case.name for case in cases] == [f"long:{index}" for index in range(10)]
    assert sum(map(count_tokens, cases[0].passages)) == pytest.approx(3000, abs=5)
    assert len(get_workload("qa").make_cases()) == len(CASES) < 100


def test_timing_cases_are_padded_with_different_passages_of_the_other_timing_cases():
    cases = get_workload("timing-500").make_cases()
    stored_text = "".join(passage for case in CASES[:10] for passage in case.passages)
    fillers = []
    for case, original in zip(cases, CASES, strict=False):
        assert set(original.passages) < set(case.passages)
        assert all(passage in stored_text for passage in case.passages)
        fillers.append(frozenset(case.passages) - set(original.passages))
    assert len(set(fillers)) == len(cases)
    assert len({case.passages.index(PASSAGES[index]) for index, case in enumerate(cases)}) > 2


def test_later_items_of_a_workload_list_override_earlier_ones():
    counts = parse_workloads("quality=4, qa, code=0,timing-300=2", {"qa": CASES})
    assert counts == {"qa": None, **dict.fromkeys(GENERATED_NAMES[:-1], 4), "timing-300": 2}


@pytest.mark.parametrize(
    ("text", "set_name", "expected_message"),
    [
        ("xquad", "qa", "unknown workload 'xquad'"),
        ("timing-500:xquad", "qa", "unknown workload 'timing-500:xquad'"),
        ("qa=-1", "qa", "needs a number of cases"),
        ("all=0", "qa", "selects no case"),
        ("all", "code", "has the name of a workload"),
    ],
)
def test_invalid_workload_lists_are_rejected(text, set_name, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        parse_workloads(text, {set_name: CASES})
