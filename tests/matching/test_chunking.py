import random

import numpy as np
import pytest

from kvblend.chunk import MIN_CHUNK_TOKENS, as_token_ids
from kvblend.matching.chunking import chunk_document, split_document, split_evenly
from kvblend.matching.namespace import Namespace
from tests.utils.samples import build_chunk_index
from tests.utils.texts import PASSAGES, QUESTION
from tests.utils.vocabularies import FAMILIES, load_tokenizer

NAMESPACE = Namespace("m", as_token_ids([]), 4096)
DOCUMENTS = {
    "prose": PASSAGES[0],
    "quoted": f'"({PASSAGES[1]})..."',
    "numbers": f"1874 1875 {PASSAGES[2]} 3.14159",
    "markup": f"## <b>Violins</b>\n\n{PASSAGES[3]}\n</p>",
    "link": f"https://example.org/bees {PASSAGES[4]} https://example.org/a_b?c=1",
    "code": "    def area(width, height):\n        # in square metres\n"
    "        if width < 0:\n            raise ValueError(width)\n        return width * height\n"
    "\n    sizes = [area(2, 3), area(4, 5)]\n    print({'sizes': sizes});\n",
    "chinese": "灯塔建于一八七四年。塔高四十米。守塔人住在塔下的小屋里。春天有许多人来岛上数海鸟。"
    "补给品至今仍然用船运来。游客需要自己带饮用水。天气不好的时候船会停航",
    "russian": "Маяк построили после двух зимних задержек. Смотрители жили в домике рядом, "
    "пока свет не стал автоматическим. Припасы по-прежнему привозят на лодке, если тихо.",
    "thai": "ประภาคารแห่งนี้สร้างเสร็จหลังจากล่าช้าไปสองฤดูหนาว หอคอยสูงสี่สิบเมตรและทาสีแดงสามแถบ "
    "ผู้ดูแลอาศัยอยู่ในกระท่อมจนกระทั่งไฟทำงานได้เอง เสบียงยังคงมาทางเรือ",
    "emoji": f"🐝🍯🧑\u200d🌾 {PASSAGES[4]} 🌻🌻🇳🇴",
}
CONTEXTS = [
    *[("", ""), ("\n", "\n"), ("\n\n", "\n\nNext"), ("\r\n", "\r\n\r\n"), ("\t", "\t1")],
    *[("Read: ", " Then"), ("text:  ", "  \n"), ("word", "word"), ("[1] ", " [2]"), ("7", "7")],
    *[('{"text": "', '"}'), ("'", "',"), ("“", "”"), ("(", ")."), ("<doc>", "</doc>")],
    *[("```\n", "\n```"), ("**", "**"), ("| ", " |"), ("---\n", "\n---"), ("文档", "。问题")],
    *[("\n\n\n    ", "...\n"), ("=", ";"), ("_", "_"), ("/", "/"), ("un", "s"), (".", "?")],
]


@pytest.fixture(params=FAMILIES)
def tokenizer(request):
    return load_tokenizer(request.param)


def build_index(tokenizer, *documents):
    return build_chunk_index(
        info
        for document in documents
        for info in chunk_document(tokenizer.encode(document), tokenizer, NAMESPACE, "t")
    )


def find_hits(index, tokenizer, prompt):
    return index.find_hits("m", "t", as_token_ids(tokenizer.encode(prompt)))


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_document_is_a_full_hit_in_every_context(tokenizer, name):
    document = DOCUMENTS[name]
    index, missed_contexts = build_index(tokenizer, document), []
    for prefix, suffix in CONTEXTS:
        for body in (document, document.strip()):
            hits = find_hits(index, tokenizer, f"Passages:{prefix}{body}{suffix}")
            if [len(hit) == len(hit.info) for hit in hits] != [True]:
                missed_contexts.append((prefix, suffix))
    assert missed_contexts == []
    (chunk,) = split_document(tokenizer.encode(document), tokenizer, 4096)
    assert len(chunk) >= len(tokenizer.encode(document)) - 12


@pytest.mark.parametrize(
    "padding",
    [("\ufeff", ""), ("\ufeff\r\n", "\r\n"), ("\n" * 90, " \n" * 90), ("\u3000" * 30, "\xa0" * 30)],
    ids=["BOM", "BOM and newlines", "blank lines", "wide spaces"],
)
def test_a_file_hits_with_or_without_its_padding(tokenizer, padding):
    for passage in (PASSAGES[0], DOCUMENTS["chinese"]):
        padded = passage.join(padding)
        index = build_index(tokenizer, padded)
        for body in (passage, padded):
            (hit,) = find_hits(index, tokenizer, f"Passages:\n{body}\n\n{QUESTION}")
            assert len(hit) == len(hit.info)


def test_shuffled_documents_match_nine_tenths_of_a_chat_prompt():
    tokenizer, rng = load_tokenizer("byte-level"), random.Random(0)
    index = build_index(tokenizer, *PASSAGES)
    for _ in range(20):
        content = "\n\n".join([*rng.sample(PASSAGES, len(PASSAGES)), "How tall is the tower?"])
        messages = [{"role": "system", "content": "Answer."}, {"role": "user", "content": content}]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        num_matched_tokens = sum(map(len, find_hits(index, tokenizer, prompt)))
        assert num_matched_tokens >= 0.9 * len(tokenizer.encode(prompt))


@pytest.mark.parametrize("text", ["", "a", " \n" * 200, "\ufeff", "Too short."], ids=len)
def test_a_short_or_blank_document_has_no_chunks(tokenizer, text):
    assert split_document(tokenizer.encode(text), tokenizer, 4096) == []


def test_the_chunks_of_arbitrary_token_ids_are_a_contiguous_slice_of_them(tokenizer):
    rng = random.Random(0)
    documents = [rng.choices(range(len(tokenizer)), k=rng.randint(1, 60)) for _ in range(40)]
    num_chunks = 0
    for token_ids in [*documents, tokenizer.encode(" word")[-2:-1] * 5000]:
        chunks = split_document(token_ids, tokenizer, 32)
        assert all(MIN_CHUNK_TOKENS <= len(chunk) <= 32 for chunk in chunks)
        assert b"".join(chunk.tobytes() for chunk in chunks) in as_token_ids(token_ids).tobytes()
        num_chunks += len(chunks)
    assert num_chunks > len(documents) // 2  # the assertions above hold trivially without chunks


def test_split_evenly_keeps_every_token():
    for length in range(MIN_CHUNK_TOKENS, 300):
        token_ids = np.arange(length, dtype=np.int32)
        chunks = split_evenly(token_ids, 40)
        assert max(map(len, chunks)) <= 40
        assert np.array_equal(np.concatenate(chunks), token_ids)


def test_the_chunks_of_a_document_share_a_document_id_within_a_tenant():
    tokenizer = load_tokenizer("byte-level")
    token_ids, namespace = tokenizer.encode(PASSAGES[0]), Namespace("m", as_token_ids([]), 50)
    first_infos, second_infos = (
        chunk_document(token_ids, tokenizer, namespace, tenant) for tenant in "ab"
    )
    assert len(first_infos) == 3
    assert len({info.document for info in first_infos}) == 1
    assert first_infos[0].document != second_infos[0].document
