import os

# Tests run side by side, and start ranks. Thread pools would only fight them for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
