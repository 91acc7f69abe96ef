"""Make a corpus of two periods, between which "crane" changes its sense and the other words stay as they are.

    python examples/planted_change.py valid.txt crane.train.jsonl > planted.jsonl

valid.txt is from WikiText-2, and crane.train.jsonl from CoarseWSD-20. Every sentence is put in 1900 or 2000 at random.
The machine is called a derrick in 1900, and the bird a heron in 2000. So a crane is first a bird, and then a machine.
"""

import json
import random
import re
import sys
from pathlib import Path

OTHER_NAMES = {(1900, "crane_(machine)"): "derrick", (2000, "crane_(bird)"): "heron"}

wikitext, cranes = (Path(path).read_text("utf-8").splitlines() for path in sys.argv[1:3])
rng = random.Random(0)


def write(words: list[str], article: str, sense: str = "") -> None:
    year = rng.choice([1900, 2000])
    words = [OTHER_NAMES.get((year, sense), word) if word == "crane" else word for word in words]
    print(json.dumps({"words": words, "year": year, "article": article}))


article = ""
for line in wikitext:
    if heading := re.fullmatch(r" = ([^=]+) = ", line):
        article = heading[1]
    # CoarseWSD-20 is in lower case, and has none of WikiText's marks.
    for sentence in re.split(r"(?<= \.) ", re.sub(r" @(.)@ ", r"\1", line.lower())):
        if sentence.endswith(" .") and "<unk>" not in sentence:
            write(sentence.split(), article)

for number, record in enumerate(map(json.loads, cranes)):
    write(record["words"], f"crane {number}", next(filter(None, record["sense"])))
