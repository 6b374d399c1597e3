"""Print the requirements of an installed build of vLLM, except those unused on a CPU.

usage: vllm_cpu_requirements.py DISTRIBUTION
"""

import re
import sys
from importlib.metadata import requires

UNUSED_PATTERN = re.compile(
    r"torchaudio|torchcodec|pynvvideocodec|flashinfer|tilelang|nvidia-|nvtx|fastsafetensors|instanttensor"
    r"|quack-kernels|tokenspeed-mla|humming-kernels",
    re.IGNORECASE,
)

for requirement in requires(sys.argv[1]):
    if "extra ==" not in requirement and not UNUSED_PATTERN.match(requirement):
        # PyPI has no CPU-only torch. Its usual build has the same CPU kernels.
        print(requirement.replace("+cpu", ""))
