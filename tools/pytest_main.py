"""Runs pytest in a Bazel target's virtualenv, with only that target's import roots."""

import os
import sys

with open(sys.argv[1]) as file:
    python = file.readline().strip()
workspace = os.path.join(os.environ["TEST_SRCDIR"], os.environ["TEST_WORKSPACE"], "")
roots = [os.path.normpath(path) for path in sys.path if path.startswith(workspace) and os.path.isdir(path + "/popcorn")]
env = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
env.update(PYTHONPATH=os.pathsep.join(roots), PYTHONSAFEPATH="1", HOME=os.environ["TEST_TMPDIR"])
args = ["-p", "no:cacheprovider", "--junitxml", os.environ["XML_OUTPUT_FILE"], *sys.argv[2:]]
os.execve(python, [python, "-m", "pytest", *args], env)
