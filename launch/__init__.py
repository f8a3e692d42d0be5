"""Starts a run or a sweep on other processes or machines. Installed as `transformer.launch`.

A launcher is a module with `Options` (its flags), `TOOLS` (the programs it needs), `describe(job, options)`, which
refuses what cannot work and says what would run, and `launch(job, options)`.
"""
