"""What one would write in the place of `aiogpu run`. It takes a source, a folder of inputs and one for outputs."""

import sys
from pathlib import Path

import cupy
import numpy as np

source, inputs, outputs = map(Path, sys.argv[1:])
kernel = cupy.RawKernel(source.read_text(), "twice")
outputs.mkdir()
for path in inputs.iterdir():
    x = cupy.asarray(np.load(path))
    y = cupy.empty_like(x)
    kernel((-(-x.size // 256),), (256,), (x, y, np.int32(x.size)))
    np.save(outputs / path.name, y.get())
