"""Measure peak memory for a model of a billion parameters, and for inputs of 8,192 tokens. Linux only.

The large model has the shape of Llama 3.2 1B, and random bfloat16 weights in shards. It needs 7 GB in TMPDIR.
"""

import multiprocessing
import os
import tempfile
from pathlib import Path

from footprint import measure

SMALL_LLAMA, LONG = "HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"
SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}


def save_large(folder: Path):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SHAPE), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1GB")
    transformers.AutoTokenizer.from_pretrained(SMALL_LLAMA).save_pretrained(folder)
    print(f"{model.num_parameters():,} parameters")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        model, cache, corpus = (Path(scratch, name) for name in ("model", "cache", "corpus.txt"))

        def extract(*flags):
            return measure("extract", corpus, "-o", Path(scratch, "store"), "--overwrite", "--quiet", *flags)

        # A child's peak starts from its parent's size, so this process stays small.
        (saver := multiprocessing.get_context("spawn").Process(target=save_large, args=[model])).start()
        saver.join()
        print("| Run | Seconds | Peak MB |\n|---|--:|--:|")
        for precision in ("fast", "exact"):
            for tokens in (20, 2048, 4096, 8192):
                corpus.write_text("the" + " the" * (tokens - 3))
                flags = "--model", LONG, "--precision", precision, "--unit", "sentence", "--layers", "3"
                if tokens == 20:
                    extract(*flags)
                print("| {}, {:,} tokens | {:.1f} | {:,.0f} |".format(precision, tokens, *extract(*flags)), flush=True)

        os.environ["LAYERTAP_CACHE"] = str(cache)
        corpus.write_text("The mouse ran.\n")
        for name in ("first use", "again"):
            print("| Large, {} | {:.0f} | {:,.0f} |".format(name, *extract("--model", model)), flush=True)
        print(f"Packed: {sum(file.stat().st_size for file in cache.glob('native/*/*.bin')) / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
