"""Training steps on modelled H100s, for zcompile and FSDP2. docs/performance.md gives the method and its limits.

The real CUDA code runs, and what it issues to the device is written to a *log*: kernels, collectives, events and
waits. Counts and memory are read from the log. Times come from playing the log on a model of the hardware.

- `jobs.py` names the models, the systems and the clusters.
- `systems.py` sets each system up.
- `log.py` writes the log, on a real GPU or on a hollow one.
- `hollow.py` makes the stand-in device skip its kernels, so that a model of 8B parameters needs no memory.
- `record.py` trains until a step is steady, and saves the log of that step.
- `logs.py` starts those recordings, and reads their logs.
- `replay.py` is the model of the hardware.
- `__main__.py` prints the tables.
"""
