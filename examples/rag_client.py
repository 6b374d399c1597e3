"""A RAG client: BM25 retrieval, then the `openai` package. Its requests have no kvblend option.

vllm serve MODEL --kv-transfer-config '{"kv_connector":"KVBlendConnector","kv_role":"kv_both"}'
kvblend warm examples/corpus
python examples/rag_client.py "What is the name of the ferry?"
"""

import argparse
import math
import os
import re
from collections import Counter
from pathlib import Path

from openai import OpenAI


def split_words(text):
    return re.findall(r"\w+", text.casefold())


class Retriever:
    def __init__(self, documents):
        self.word_counts = {document: Counter(split_words(document)) for document in documents}
        all_counts = self.word_counts.values()
        self.document_frequencies = Counter(word for counts in all_counts for word in counts)
        self.mean_num_words = sum(counts.total() for counts in all_counts) / len(all_counts)

    def find_documents(self, question, limit):
        scores = {document: self.compute_bm25(question, document) for document in self.word_counts}
        return sorted(scores, key=scores.get, reverse=True)[:limit]

    def compute_bm25(self, question, document):
        counts = self.word_counts[document]
        length_norm = 1.2 * (0.25 + 0.75 * counts.total() / self.mean_num_words)
        return sum(
            math.log((len(self.word_counts) + 1) / (self.document_frequencies[word] + 0.5))
            * (counts[word] / (counts[word] + length_norm))
            for word in split_words(question)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://localhost:8000")
    parser.add_argument("--corpus", type=Path, default=Path(__file__).with_name("corpus"))
    parser.add_argument("--top", type=int, default=4, help="documents in the prompt")
    arguments = parser.parse_args()
    files = sorted(path for path in arguments.corpus.rglob("*") if path.suffix in (".md", ".txt"))
    if not files:
        parser.error(f"there is no .md or .txt file in {arguments.corpus}")
    retriever = Retriever(file.read_text("utf-8-sig") for file in files)
    documents = retriever.find_documents(arguments.question, arguments.top)

    client = OpenAI(base_url=f"{arguments.url}/v1", api_key=os.getenv("VLLM_API_KEY", "unused"))
    instruction = f"Question: {arguments.question}\nAnswer from the text above, in one sentence."
    response = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": "\n\n".join([*documents, instruction])}],
        temperature=0,
        max_tokens=48,
    )
    print(response.choices[0].message.content)
    # A server with kvblend adds its usage to the response.
    if usage := (response.model_extra.get("kv_transfer_params") or {}).get("kvblend"):
        reason = f" ({usage['reason']})" if "reason" in usage else ""
        print(f"reused {usage['matched_tokens']} of {usage['prompt_tokens']} tokens{reason}")


if __name__ == "__main__":
    main()
