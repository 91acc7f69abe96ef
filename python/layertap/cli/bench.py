"""The `bench` command."""

import layertap
from .show import say, table


def _show(bench: "layertap.Bench") -> None:
    lines = {
        "model": f"{bench.model}, {bench.backend} back end, ready in {bench.startup_seconds:.1f} s",
        "processor": f"{bench.processor}, {bench.threads} thread{'s' * (bench.threads > 1)}",
        "GPU": bench.gpu or "",
        "GEMM": f"{bench.gemm_gflops:,.1f} GFLOP/s",
        "int16": f"{bench.variant}: {bench.product_gops:,.0f} GOP/s a core, {bench.of_peak:.0%} of its register peak"
        if bench.variant
        else "",
        "copy": f"{bench.copy_gb_per_second:.1f} GB/s to the host" if bench.copy_gb_per_second else "",
        "disk": f"{bench.disk_gb_per_second:.2f} GB/s",
    }
    table((line for line in lines.items() if line[1]), "<<")
    say()
    rows = [("workload", "tokens/s", "GFLOP/s", "of GEMM", "GB/s", "of copy or disk", "limit")]
    for one in bench.workloads:
        output = f"{one.gb_per_second:.3f}", "" if one.of_output is None else f"{one.of_output:.0%}", one.limit or ""
        rows.append((one.name, f"{one.tokens_per_second:,.0f}", f"{one.gflops:,.1f}", f"{one.of_gemm:.0%}", *output))
    table(rows, "<>>>>><")
