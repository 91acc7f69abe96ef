"""Measure what each layer says about a label or a dependency tree.

    probe.py        checks the flags, and runs the study. Start reading here.
    stores.py       opens one model's splits, or the stores of several models
    labels.py       lists the probes for one target, and turns their outcomes into a result
    measurements.py reads many targets at once, and `--covariates`
    regression.py   leaves out examples that lack any of those, and scores ridge regression
    controls.py     the inputs of `--control store:PATH` and `--control vectors:FILE`
    structural.py   `--probe structural`
    tables.py       `--predictions` and `--table`

The probes for labels are trained by `layertap.analysis.probing`.
"""
