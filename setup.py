"""Puts samplers/ and models/ inside the package. A clone on Windows may lack the links that do so in the tree."""

from setuptools import find_packages, setup

FOLDERS = ("samplers", "models")
setup(
    packages=sorted(
        {
            *find_packages(include=["ppl", "ppl.*"]),
            *(f"ppl.{name}" for folder in FOLDERS for name in find_packages(include=[folder, f"{folder}.*"])),
        }
    ),
    package_dir={"ppl": "ppl"} | {f"ppl.{folder}": folder for folder in FOLDERS},
)
