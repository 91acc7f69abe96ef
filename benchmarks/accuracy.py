"""Compare a store of mean-pooled words with float32 transformers, run on one record at a time."""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import layertap


def reference(model, tokenizer, start_token, text, spans):
    """Return the reference vectors of one record, as (layers, words, width)."""
    encoding = tokenizer(text, return_offsets_mapping=True, split_special_tokens=True)
    lead = [tokenizer.convert_tokens_to_ids(start_token)] if start_token else []
    ids, (starts, ends) = lead + encoding.input_ids, torch.tensor([(0, 0)] * len(lead) + encoding.offset_mapping).T
    weights = ((starts < spans[:, 1:]) & (ends > spans[:, :1])).to(model.dtype)
    states = torch.cat(model(torch.tensor([ids]), output_hidden_states=True).hidden_states)
    return (weights / weights.sum(dim=1, keepdim=True).clamp(min=1) @ states).numpy()


@torch.inference_mode()
def references(store, dtype=torch.float32):
    info, rows = layertap.info(store), store.rows
    tokenizer = AutoTokenizer.from_pretrained(info.model, revision=info.revision)
    model = AutoModel.from_pretrained(info.model, revision=info.revision, dtype=dtype).eval()
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    spans = torch.tensor(np.stack([rows["start"], rows["end"]], axis=1)).split(np.bincount(rows["record"]).tolist())
    pairs, start = zip(store.records["text"].to_pylist(), spans, strict=True), info.options["start_token"]
    return np.concatenate([reference(model, tokenizer, start, *pair) for pair in pairs], axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+", help="stores of one model and one corpus, with no windowed record")
    parser.add_argument("--keep", type=Path, help="a .npy file that keeps the reference from one run to the next")
    parser.add_argument("--float64", action="store_true", help="also give the reference's own error")
    arguments = parser.parse_args()
    stores = [layertap.open(path) for path in arguments.stores]
    if arguments.keep and arguments.keep.exists():
        expected = np.load(arguments.keep, mmap_mode="r")
    else:
        expected = references(stores[0])
        if arguments.keep:
            np.save(arguments.keep, expected)
    if arguments.float64:
        true = references(stores[0], torch.float64)
        own = np.linalg.norm(expected - true, axis=(1, 2)) / np.linalg.norm(true, axis=(1, 2))
        print(f"float32 transformers: worst {own.max():.1e}")
    for store in stores:
        wrong = np.stack([np.square(store.vectors(layer) - expected[layer]).sum(axis=1) for layer in store.layers])
        size = np.stack([np.square(expected[layer]).sum(axis=1) for layer in store.layers])
        layers = np.sqrt(wrong.sum(axis=1, dtype=np.float64) / size.sum(axis=1, dtype=np.float64))
        p99, worst = np.quantile(np.sqrt(wrong / np.maximum(size, 1e-30)).max(axis=0), [0.99, 1])
        print(f"{store.path}: {len(store):,} rows, worst {layers.max():.1e}; by layer", *(f"{e:.1e}" for e in layers))
        print(f"Single rows, each in its worst layer: 99th percentile {p99:.1e}, maximum {worst:.1e}")


if __name__ == "__main__":
    main()
