"""Two package roots in one distribution. The metadata is in pyproject.toml.

`kernels` itself must never be a package: it would hide the one of that name that transformers imports.
"""

from setuptools import find_namespace_packages, find_packages, setup

setup(
    packages=find_packages(include=["lingprobe", "lingprobe.*"])
    + find_namespace_packages("kernels", include=["lingprobe_kernels*"]),
    package_dir={"lingprobe": "lingprobe", "lingprobe_kernels": "kernels/lingprobe_kernels"},
    package_data={
        "lingprobe": ["py.typed"],
        "lingprobe.data": ["sample.conllu", "sets/*.csv"],
        "lingprobe.probing": ["valence/*.txt"],
        "lingprobe.report": ["templates/*"],
        "lingprobe.steering": ["topics/*.txt", "trained_heads/*.safetensors"],
        "lingprobe_kernels": ["py.typed"],
    },
)
