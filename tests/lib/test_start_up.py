import subprocess
import sys

PROGRAM = """
import gc, weakref
from quartet.start_up import importing_libraries

with importing_libraries():
    import numpy

class Model:
    pass

model = Model()
model.itself, reference = model, weakref.ref(model)
del model
gc.collect()
print(gc.isenabled(), reference() is None, any(own is numpy for own in gc.get_objects()))
"""


def test_the_collector_passes_over_libraries_and_frees_what_comes_later():
    shown = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert shown.split() == ["True", "True", "False"]
