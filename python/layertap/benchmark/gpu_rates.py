from layertap.benchmark.rates import GpuRates as GpuRates  # MOVED
