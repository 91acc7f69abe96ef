"""Compare a store of mean-pooled words with float32 transformers, run on one record at a time."""

import argparse

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import layertap


def reference(model, tokenizer, text, spans):
    """(layers, words, width)."""
    encoding = tokenizer(text, return_offsets_mapping=True, return_tensors="pt", split_special_tokens=True)
    starts, ends = encoding.pop("offset_mapping")[0].T
    weights = ((starts < spans[:, 1:]) & (ends > spans[:, :1])).float()
    states = torch.cat(model(**encoding, output_hidden_states=True).hidden_states)
    return (weights / weights.sum(dim=1, keepdim=True).clamp(min=1) @ states).numpy()


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+", help="stores of one model and one corpus, with no windowed record")
    stores = [layertap.open(path) for path in parser.parse_args().stores]
    info, rows = layertap.info(stores[0]), stores[0].rows
    tokenizer = AutoTokenizer.from_pretrained(info.model, revision=info.revision)
    model = AutoModel.from_pretrained(info.model, revision=info.revision, dtype=torch.float32).eval()
    spans = torch.tensor(np.stack([rows["start"], rows["end"]], axis=1)).split(np.bincount(rows["record"]).tolist())
    texts = stores[0].records["text"].to_pylist()
    expected = np.concatenate([reference(model, tokenizer, *pair) for pair in zip(texts, spans, strict=True)], axis=1)
    for store in stores:
        errors = [np.linalg.norm(store.vectors(n) - expected[n]) / np.linalg.norm(expected[n]) for n in store.layers]
        print(f"{store.path}: {len(store):,} rows, worst {max(errors):.1e}; by layer", *(f"{e:.1e}" for e in errors))


if __name__ == "__main__":
    main()
