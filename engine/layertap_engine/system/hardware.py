from layertap_engine.system.cpus import usable_threads as usable_threads  # MOVED  # noqa
from layertap_engine.system.cpus import limited_threads as limited_threads  # MOVED
from layertap_engine.system.cpus import processor_name as processor_name  # MOVED
from layertap_engine.system.cpus import torch_threads as torch_threads  # MOVED
