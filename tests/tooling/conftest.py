import sys
from pathlib import Path

# For `benchmarks`. It goes last, so that the checkout's jax_deform does not hide the installed one.
sys.path.append(str(Path(__file__).parents[2]))
