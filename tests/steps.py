"""Run one wrapper of a kernel as a program of its own."""

from layertap_kernels.program import PARTS_PER_CORE, Program
from layertap_kernels.team import Run, _Job


def run_step(wrapper, *arguments, cores=1, **keywords):
    """With `cores`, the steps are cut up as they would be for so many, and this thread does every part."""
    program, run = Program(), Run()
    wrapper(program, *arguments, **keywords)
    if cores == 1:
        run.execute(program)
        return
    job = _Job(program, run)
    job.cores[0] = cores
    job.work(run.workspace, job.cores)
    assert job.progress[:, :4].tolist() == [[cores * PARTS_PER_CORE] * 3 + [0]] * len(program.kernels)
