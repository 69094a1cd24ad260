import os

# transformers imports Triton, so the interpreter must be chosen first. These tests run on the CPU.
os.environ["TRITON_INTERPRET"] = "1"
