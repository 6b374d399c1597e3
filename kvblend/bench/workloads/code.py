"""Seeded questions about line-numbered excerpts of the running Python's standard library."""

import ast
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from random import Random

from kvblend.bench.cases import Case, CountTokens
from kvblend.errors import ConfigError

_FILE_COUNTS = (3, 4)
_MAX_NUM_SAMPLED_EXCERPTS = 2000
_MIN_FILL_RATIO = 0.8  # an excerpt that the end of its file makes shorter is not used

type _Question = tuple[str, str]  # its text, and the answer


@dataclass(frozen=True)
class _Excerpt:
    file_name: str
    text: str
    function: ast.FunctionDef  # one whose signature is in `text`
    is_function_complete: bool


def _ask_last_parameter(excerpt: _Excerpt) -> _Question | None:
    arguments = excerpt.function.args
    parameters = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    if len(parameters) < 2 or arguments.vararg or arguments.kwarg or len(parameters[-1].arg) < 3:
        return None
    return f"What is the last parameter of {excerpt.function.name}?", parameters[-1].arg


def _ask_exception(excerpt: _Excerpt) -> _Question | None:
    names = {
        ast.unparse(node.exc.func) if isinstance(node.exc, ast.Call) else ""
        for node in ast.walk(excerpt.function)
        if isinstance(node, ast.Raise)
    }
    if not excerpt.is_function_complete or len(names) != 1 or not min(names).isidentifier():
        return None
    return f"Which exception does {excerpt.function.name} raise?", min(names)


def _ask_default_value(excerpt: _Excerpt) -> _Question | None:
    arguments = excerpt.function.args
    for parameter, default in zip(arguments.args[::-1], arguments.defaults[::-1], strict=False):
        # None and the booleans could be guessed.
        if isinstance(default, ast.Constant) and type(default.value) in (int, str):
            value = str(default.value)
            if value.isalnum() and value in excerpt.text:
                subject = f"{parameter.arg} in {excerpt.function.name}"
                return f"What is the default value of {subject}?", value
    return None


def _ask_file(excerpt: _Excerpt) -> _Question:
    return f"Which file defines {excerpt.function.name}?", excerpt.file_name


def _ask_line_number(excerpt: _Excerpt) -> _Question:
    return f"On which line is {excerpt.function.name} defined?", str(excerpt.function.lineno)


_QUESTION_MAKERS: tuple[Callable[[_Excerpt], _Question | None], ...] = (
    _ask_last_parameter,
    _ask_exception,
    _ask_default_value,
    _ask_file,
    _ask_line_number,
)


def generate_case(index: int, seed: int, num_tokens: int, count_tokens: CountTokens) -> Case:
    """`index` selects the kind of question round-robin. A case does not depend on earlier cases."""
    random = Random(f"{seed} code {index}")
    num_files = random.choice(_FILE_COUNTS)
    make_question = _QUESTION_MAKERS[index % len(_QUESTION_MAKERS)]
    excerpts = _sample_excerpts(random, num_tokens // num_files, count_tokens)
    while True:
        queried = next(excerpts)
        definition = f"def {queried.function.name}("
        question = make_question(queried)
        if question and question[1] not in question[0] and queried.text.count(definition) == 1:
            break
    texts_by_file = {queried.file_name: queried.text}
    while len(texts_by_file) < num_files:
        if definition not in (excerpt := next(excerpts)).text:
            texts_by_file.setdefault(excerpt.file_name, excerpt.text)
    passages = random.sample(list(texts_by_file.values()), num_files)
    return Case(f"code:{index}", tuple(passages), question[0], (question[1],))


def _sample_excerpts(
    random: Random, num_tokens: int, count_tokens: CountTokens
) -> Iterator[_Excerpt]:
    """Each has about `num_tokens` tokens, and starts at a function."""
    directory = Path(sysconfig.get_path("stdlib"))
    paths = sorted(directory.glob("[a-z]*.py"))
    for path in random.choices(paths, k=_MAX_NUM_SAMPLED_EXCERPTS) if paths else ():
        lines, functions = _parse_file(path)
        if not functions:
            continue
        start = end = random.choice(functions).lineno
        text = f"File: {path.name}"
        num_excerpt_tokens = count_tokens(text)
        while end <= len(lines) and num_excerpt_tokens < num_tokens:
            line = f"\n{end}\t{lines[end - 1]}".rstrip()
            text, num_excerpt_tokens = text + line, num_excerpt_tokens + count_tokens(line)
            end += 1
        visible = [each for each in functions if start <= each.lineno < each.body[0].lineno <= end]
        if visible and num_excerpt_tokens >= _MIN_FILL_RATIO * num_tokens:
            function = random.choice(visible)
            yield _Excerpt(path.name, text, function, (function.end_lineno or end) < end)
    raise ConfigError(
        f"the workload code found no suitable excerpts of {num_tokens:,} tokens in {directory}; "
        "change --tokens, or omit code from --workloads"
    )


@lru_cache(maxsize=256)
def _parse_file(path: Path) -> tuple[list[str], list[ast.FunctionDef]]:
    """The file's lines, and its functions and methods other than special methods."""
    source = path.read_text("utf-8")
    functions = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("__")
    ]
    return source.removesuffix("\n").split("\n"), functions
