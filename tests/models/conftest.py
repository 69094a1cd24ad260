import os

# transformers imports Triton, so the interpreter must be chosen first. These tests run on the CPU.
os.environ["TRITON_INTERPRET"] = "1"
# TRL's trainers would tell the Hub that they ran.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
