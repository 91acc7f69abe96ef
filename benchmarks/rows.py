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
    """Return each row's worst error, the worst layer's and score's, and the share of tokens computed again."""
    row_errors, wrong, size, bits, recomputed, computed = [], 0, 0, 0, 0, 0
    groups = np.cumsum(list(map(len, texts))) // (CHARACTERS_AT_ONCE // len(sites))
    for group in np.unique(groups):
        some = [texts[index] for index in np.flatnonzero(groups == group)]
        found, expected = fast.encode(some), exact.encode(some)
        squares = []
        for site in sites:
            for layer in found.layers[site != "layer" :]:
                ours, true = (store.at(site).vectors(layer) for store in (found, expected))
                squares.append([np.einsum("ij,ij->i", rows, rows) for rows in (ours - true, true)])
        errors, norms = np.array(squares, np.float64).swapaxes(0, 1)
        row_errors.append(np.sqrt(errors / np.maximum(norms, 1e-60)).max(axis=0))
        wrong, size = wrong + errors.sum(axis=1), size + norms.sum(axis=1)
        if "surprisal" in found.rows.column_names:
            bits = max(bits, np.nanmax(np.abs(np.subtract(found.rows["surprisal"], expected.rows["surprisal"]))))
        counts = layertap.info(found).counts
        recomputed, computed = recomputed + counts.recomputed, computed + counts.computed
    return np.concatenate(row_errors), np.sqrt(wrong / size).max(), bits, recomputed / max(computed, 1)


def simulate_gpu():
    """Make the torch back end take the CPU for a GPU. As there, float16 products are summed in float32."""
    from torch.nn import functional

    from layertap_engine.backends import choose, gpu
    from layertap_engine.pipeline import extractor

    def summing_in_float32(operation):
        def run(*tensors, **settings):
            widened = (one.float() if one is not None and one.is_floating_point() else one for one in tensors)
            return operation(*widened, **settings).to(tensors[0].dtype)

        return run

    functional.linear = summing_in_float32(functional.linear)
    functional.scaled_dot_product_attention = summing_in_float32(functional.scaled_dot_product_attention)
    on_device = gpu.torch_runner
    gpu.torch_runner = lambda model, options, _, **settings: on_device(model, options, None, **settings)
    gpu.GRID_TOKENS = 1024
    choose.parse_device = lambda _: (0,)
    extractor.gpu_name = lambda _: "simulated"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--characters", type=int, default=150_000, help="how much of each corpus to use")
    parser.add_argument("--special", default="drop")
    parser.add_argument("--layers", default="all")
    parser.add_argument("--score", help="also give the largest error of a score, in bits")
    parser.add_argument("--sites", default="layer")
    parser.add_argument("--simulate-gpu", action="store_true", help="run the GPU's float16 on the CPU")
    arguments = parser.parse_args()
    options = {"unit": "token"} | {name: getattr(arguments, name) for name in ("special", "sites", "layers", "score")}
    exact = layertap.Encoder(arguments.model, precision="exact", device="cpu", **options)
    if arguments.simulate_gpu:
        simulate_gpu()
    fast = layertap.Encoder(arguments.model, **options)
    print("| Corpus | Rows | Worst layer | 99.9th percentile | Worst row | Worst score | Computed again |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for corpus in arguments.corpora:
        rows, layer, bits, share = compare(
            fast, exact, texts_of(corpus, arguments.characters), arguments.sites.split(",")
        )
        figures = " | ".join(f"{error:.1e}" for error in (layer, *np.quantile(rows, [0.999, 1]), bits))
        print(f"| {corpus.name} | {len(rows):,} | {figures} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
