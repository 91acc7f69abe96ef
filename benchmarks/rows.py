"""Compare every token's row under the default precision with `--precision exact`, in its worst layer."""

import argparse
from pathlib import Path

import numpy as np

import layertap

CHARACTERS_AT_ONCE = 20_000


def texts_of(path: Path, characters: int) -> list[str]:
    """Return the first sentences of a treebank as they were written, or the first lines of a text file."""
    lines = path.read_text(encoding="utf-8").splitlines()
    if path.suffix == ".conllu":
        lines = [line.removeprefix("# text = ") for line in lines if line.startswith("# text = ")]
    texts = [line.strip() for line in lines if line.strip()]
    return texts[: np.searchsorted(np.cumsum(list(map(len, texts))), characters) + 1]


def compare(fast, exact, texts: list[str], sites: list[str]):
    """Return each row's worst error, the worst layer's error, and the share of tokens that were computed again."""
    row_errors, wrong, size, recomputed, computed = [], 0, 0, 0, 0
    groups = np.cumsum(list(map(len, texts))) // (CHARACTERS_AT_ONCE // len(sites))
    for group in np.unique(groups):
        some = [texts[index] for index in np.flatnonzero(groups == group)]
        found, expected = fast.encode(some), exact.encode(some)
        squares = []
        for site in sites:
            for layer in found.layers[site != "layer" :]:
                ours, true = (store.at(site).vectors(layer).astype(np.float32) for store in (found, expected))
                squares.append([np.square(ours - true).sum(axis=1), np.square(true).sum(axis=1)])
        errors, norms = np.array(squares, np.float64).swapaxes(0, 1)
        row_errors.append(np.sqrt(errors / np.maximum(norms, 1e-60)).max(axis=0))
        wrong, size = wrong + errors.sum(axis=1), size + norms.sum(axis=1)
        counts = layertap.info(found).counts
        recomputed, computed = recomputed + counts.recomputed, computed + counts.computed
    return np.concatenate(row_errors), np.sqrt(wrong / size).max(), recomputed / max(computed, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--characters", type=int, default=150_000, help="how much of each corpus to use")
    parser.add_argument("--special", default="drop")
    parser.add_argument("--sites", default="layer")
    arguments = parser.parse_args()
    options = {"unit": "token", "special": arguments.special, "sites": arguments.sites}
    fast, exact = (layertap.Encoder(arguments.model, precision=one, **options) for one in ("fast", "exact"))
    print("| Corpus | Rows | Worst layer | 99.9th percentile | Worst row | Computed again |\n|---|--:|--:|--:|--:|--:|")
    for corpus in arguments.corpora:
        rows, layer, share = compare(fast, exact, texts_of(corpus, arguments.characters), arguments.sites.split(","))
        figures = " | ".join(f"{error:.1e}" for error in (layer, *np.quantile(rows, [0.999, 1])))
        print(f"| {corpus.name} | {len(rows):,} | {figures} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
