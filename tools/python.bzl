"""The targets that every package has."""

load("@rules_python//python:defs.bzl", "py_library", "py_test")

def portion(name, visibility, deps = []):
    """This folder's part of the `popcorn` package."""
    py_library(
        name = name,
        srcs = native.glob(["popcorn/**/*.py"]),
        data = native.glob(["popcorn/**"], exclude = ["**/*.py", "**/__pycache__/**"], allow_empty = True),
        imports = ["."],
        visibility = visibility,
        deps = deps,
    )

def pytest_test(name, srcs, venv, deps, helpers = [], data = [], size = "large", tags = []):
    """Runs `srcs` in one virtualenv, which sees only the portions in `deps`."""
    env = venv + "//:env.txt"
    py_test(
        name = name,
        size = size,
        tags = tags,
        srcs = srcs + helpers + ["//tools:pytest_main.py"],
        main = "//tools:pytest_main.py",
        args = ["$(rootpath %s)" % file for file in [env] + srcs],
        data = data + [env, "//:pyproject.toml"],
        legacy_create_init = 0,
        deps = deps,
    )

def pytest_files(name, files, groups, **settings):
    """A target for each file, and for `//...` a few that share them out, since each target imports torch anew."""
    for target, file in files.items():
        pytest_test(name = target, srcs = [file], tags = ["manual"], **settings)
    for group in range(groups):
        srcs = [file for place, file in enumerate(files.values()) if place % groups == group]
        pytest_test(name = "%s_%d" % (name, group), srcs = srcs, **settings)

def backend(name):
    """A backend's library, and its tests in the environment of its own lock file."""
    portion(name, visibility = ["//tests:__pkg__", "//tools:__pkg__"], deps = ["//core", "//kernels"])
    pytest_test(
        name = "test",
        srcs = native.glob(["tests/test_*.py"]),
        helpers = native.glob(["tests/*.py"], exclude = ["tests/test_*.py"], allow_empty = True),
        venv = "@venv_" + name,
        deps = [":" + name, "//:conftest"],
    )
