"""With this folder on its path, a process has the stand-in's GPUs."""

import os

import pynvml

from tests.power.library import Library

pynvml.nvmlLib = Library(os.environ["PAFT_POWER_DIR"])
