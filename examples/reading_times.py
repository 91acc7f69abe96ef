"""Does GPT-2's surprisal predict how long people take to read a word of the Natural Stories?

    python examples/reading_times.py all_stories.tok processed_wordinfo.tsv

The files are from github.com/languageMIT/naturalstories. This needs pandas.
"""

import csv
import sys

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import layertap

words, times = (pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False) for path in sys.argv[1:3])
words = words.sort_values(["item", "zone"], ignore_index=True)
stories = [story.word.tolist() for _, story in words.groupby("item")]

for boundary in ("none", "corrected"):
    encoder = layertap.Encoder("openai-community/gpt2", score="surprisal", boundary=boundary, layers=0)
    table = words.assign(bits=encoder.encode(stories).rows["surprisal"].to_numpy(), letters=words.word.str.len())
    # Readers slow down a word late, so the one before counts too.
    table = table.join(table.groupby("item")[["bits", "letters"]].shift().add_suffix("_before")).dropna()
    table = table.merge(times[["item", "zone", "meanItemRT"]])

    def explained(columns, table=table):
        """Of the variance, when each story is predicted from the others."""
        guess = cross_val_predict(
            LinearRegression(), table[columns], table.meanItemRT, groups=table["item"], cv=LeaveOneGroupOut()
        )
        return 1 - np.var(table.meanItemRT - guess) / np.var(table.meanItemRT)

    plain, surprisal = ["letters", "letters_before", "zone"], ["bits", "bits_before"]
    own, before = LinearRegression().fit(table[surprisal + plain], table.meanItemRT).coef_[:2]
    print(f"--boundary {boundary}: {len(table):,} words, r = {table.bits.corr(table.meanItemRT):.3f}")
    print(f"  A bit costs {own:.2f} ms on its word, and {before:.2f} ms on the next.")
    print(f"  Length and place explain {explained(plain):.3f}, and with surprisal {explained(plain + surprisal):.3f}.")
