"""Searches Python's language reference by the cosine between embeddings. Pass a question, or take the default.

Hashed words stand in for a model's embeddings, so that nothing need be downloaded.
"""

import re
import sys
import zlib
from pydoc_data.topics import topics

import numpy as np

import anygemm as ag


def embed(texts, width=2048):
    vectors = np.zeros((len(texts), width), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        vector[[zlib.crc32(word.encode()) % width for word in re.findall(r"\w+", text.lower())]] = 1
    return vectors


if __name__ == "__main__":
    passages = {" ".join(part.split()): name for name, text in topics.items() for part in text.split("\n\n")}
    texts = [text for text in passages if len(text) > 80]
    vectors = embed(texts)
    rarity = np.log(len(texts) / (1 + vectors.sum(0)))
    index = ag.pack((vectors * rarity).astype(np.float16))  # once, for any number of questions

    question = " ".join(sys.argv[1:]) or "insert debugging assertions into a program"
    distances, rows = ag.nearest((embed([question])[0] * rarity).astype(np.float16), index, 3, metric="cosine")
    for distance, row in zip(distances, rows, strict=True):
        print(f"{distance:.2f}  {texts[row][:110]}")
    print("the best is in the topic", passages[texts[rows[0]]])
