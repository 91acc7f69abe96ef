"""The code that several studies share: choosing vectors, splitting data, running jobs and training probes."""
