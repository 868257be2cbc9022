"""The list of packages. pyproject.toml holds all else, but cannot search for them in two places."""

from setuptools import find_packages, setup

TRAINING_FOLDERS = ("callbacks", "configs", "datamodules", "lightning_modules")

packages = find_packages("src")
for folder in TRAINING_FOLDERS:
    packages.append(f"steerlet.{folder}")
    packages += [f"steerlet.{folder}.{name}" for name in find_packages(folder)]

setup(packages=packages)
