"""A job on the simulated driver with modules."""

import json

from tests.support.build import library


def driver(*flags):
    return library("simulated_modules", "libcuda.so.1", "-Wl,-Bsymbolic", "-Wno-unused-value", *flags)


def evaluator(job):
    return lambda expression: json.loads(job.ask(expression))
