"""Every use of vLLM beyond its connector interface, its config and its public `LLM` API.

None of this is stable across vLLM versions. `tests/connectors/vllm/compat/` has a contract test
for each name here; run those first when a new version is released.
"""
