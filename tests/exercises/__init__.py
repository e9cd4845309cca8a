"""One small call of each op, for the tests that hold for all ops.

An exercise takes a device and a `scale` for its sizes. It returns a function, and the float
tensors to call it with, in each of which it is differentiable. Together the exercises launch every
kernel. Each module in this folder lists its own in `EXERCISES`.
"""

import importlib
import pkgutil

EXERCISES = {
    exercise.__name__: exercise
    for module in pkgutil.iter_modules(__path__)
    for exercise in importlib.import_module(f"{__name__}.{module.name}").EXERCISES
}
