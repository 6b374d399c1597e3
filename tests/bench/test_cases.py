import json
import re

import pytest

from kvblend.bench.cases import Case, make_throughput_cases, read_cases, resize_case
from kvblend.bench.recall import TASKS, generate_case, parse_tasks
from kvblend.errors import ConfigError

RECORD = {"passages": ["Один\u2028", "三"], "question": "Why?", "answers": ["So"]}
LINE = json.dumps(RECORD, ensure_ascii=False)


def count_words(text):
    return len(text.split())


def make_case(name, num_passages, num_words=50):
    texts = tuple(f"{name}{number} " * num_words for number in range(num_passages))
    return Case(name, texts, f"{name}?", (f"{name}{num_passages - 1}",))


def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(tmp_path):
    path = tmp_path / "set.jsonl"
    path.write_bytes(f"\ufeff{LINE}\r\n\r\n{LINE}".encode())
    assert read_cases(path) == [
        Case(f"set:{index}", tuple(RECORD["passages"]), "Why?", ("So",)) for index in (0, 1)
    ]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORD, indent=2),
        json.dumps([RECORD], indent=0),
        json.dumps(RECORD | {"score": float("nan")}),
        LINE.replace('"answers": ["So"]', '"answer": "So"'),
        LINE.replace('"answers"', '"Answers "'),
        LINE.replace('"passages"', '"ctxs"'),
    ],
)
def test_other_forms_give_the_same_case(tmp_path, text):
    (path := tmp_path / "set.json").write_text(text, "utf-8")
    assert read_cases(path) == [Case("set:0", tuple(RECORD["passages"]), "Why?", ("So",))]


def test_reads_the_cacheblend_format(tmp_path):
    contexts = [{"title": "T", "text": "one"}, {"title": "", "text": "two"}]
    path = tmp_path / "set.json"
    path.write_text(json.dumps([{"ctxs": contexts, "question": "Q", "answers": [["a"], 7]}]))
    assert read_cases(path) == [Case("set:0", ("T\n\none", "two"), "Q", ("a", "7"))]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (f"{LINE}\n\n{{".encode(), "line 3"),
        (b'{"passages": ["a"]}', "line 1.*`question`"),
        (b'[{"passages": [" "], "question": "q"}]', "item 1.*no `passages`"),
        (LINE.encode("utf-16"), "UTF-8"),
        (b"[" * 100_000, "set.jsonl"),
        (b"\n", "no cases"),
        (LINE.replace("answers", "ground_truth").encode(), "`ground_truth` but no `answers`"),
        (LINE.replace("answers", "anwsers").encode(), "`anwsers` but no `answers`"),
    ],
    ids=["json", "field", "blank", "encoding", "nesting", "empty", "synonym", "typo"],
)
def test_invalid_input_is_reported(tmp_path, content, expected_message):
    path = tmp_path / "set.jsonl"
    path.write_bytes(content)
    with pytest.raises(ConfigError, match=expected_message):
        read_cases(path)


@pytest.mark.parametrize("num_tokens", [60, 120, 200, 330, 1500])
def test_resizing_gives_the_length_and_keeps_the_answer(num_tokens):
    case, fillers = make_case("a", 4), make_case("b", 4).passages
    passages = resize_case(case, num_tokens, fillers, count_words).passages
    assert sum(map(count_words, passages)) == pytest.approx(num_tokens, abs=1)
    assert case.passages[-1] in passages
    leading_names = [passage[:2] for passage in passages[:4]]
    assert leading_names == sorted(leading_names)
    assert (len(set(passages)) < len(passages)) == (num_tokens > 400)


def test_shuffles_stay_in_the_pool_and_share_no_prefix():
    cases = [make_case(name, 4) for name in "abcde"]
    throughput_cases = make_throughput_cases(cases, num_requests=8, pool_size=8, seed=0)
    pool = {*cases[0].passages, *cases[1].passages}
    assert {case.passages[0] for case in throughput_cases} == pool
    assert all(
        len(pool.intersection(case.passages)) == len(case.passages) == 4
        for case in throughput_cases
    )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("num_tokens", [100, 800, 8000])
def test_a_recall_question_has_exactly_its_answers(task, num_tokens):
    for index in range(5):
        case = generate_case([task], index, 0, num_tokens, count_words)
        lines = "\n".join(case.passages).split("\n")
        assert num_tokens <= sum(map(count_words, lines)) <= num_tokens + 20
        name = re.fullmatch(
            r".* (?:the|is) (.+?)(?: locker| team hold| equal to)?\?", case.question
        )
        if task == "chains":
            variables = dict(line.split(" = ") for line in lines if " = " in line)
            values = [variables[variables[name[1]]]]
        else:
            mentions = (line for line in lines if re.search(f"(?:[Tt]he|item:) {name[1]} ", line))
            values = [re.search(r"\d{5}", line)[0] for line in mentions]
        assert sorted(values) == sorted(case.answers)


def test_recall_cases_depend_on_the_seed_and_index_alone():
    def generate_any_task(index, seed):
        return generate_case(parse_tasks("all"), index, seed, 300, count_words)

    expected = generate_case(["values"], 1, 0, 300, count_words)
    assert generate_any_task(5, 0) == generate_any_task(5, 0) == expected
    cases = [generate_any_task(5, 0), generate_any_task(5, 1), generate_any_task(9, 0)]
    assert len({case.passages for case in cases}) == 3
