"""Pipeline parallelism.

vLLM gives all stages the same steps, but a stage may start a step only after the previous stage's
hooks for it have returned. A hook can therefore wait for an earlier stage in the same step, or for
any stage in an earlier step. Waiting for a later stage in the same step would deadlock.
"""
