"""Compile each Triton kernel for an H100, with and without its optional arguments."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from layertap_engine.backends.torch import triton_kernels

TYPES = {
    "*fp16": "addend narrow query key value vectors",
    "*fp32": "x weight bias total out cos_sin sums norms partials",
    "*i32": "offsets positions members bags",
    "i32": "stride query_stride key_stride value_stride length_bound before after whole count",
    "fp32": "epsilon scale",
}
SIZES = {"width": 48, "columns": 64, "heads": 6, "group": 2, "half": 24, "rows": 8, "tile": 32}
VARIANTS = [
    SIZES | {"centred": True, "maximum": True},
    SIZES | {"centred": False, "maximum": False} | dict.fromkeys(["addend", "bias", "total", "narrow", "vectors"]),
]

kinds = {name: kind for kind, names in TYPES.items() for name in names.split()}
for name in ("add_and_normalise", "rotate", "attend", "pool_and_measure"):
    kernel = getattr(triton_kernels, name)
    for variant in VARIANTS:
        constants = {own: value for own, value in variant.items() if own in kernel.arg_names}
        signature = {own: "constexpr" if own in constants else kinds[own] for own in kernel.arg_names}
        assert triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32)).asm["cubin"]
