"""A virtualenv as a repository: built from a lock file, or adopted from $POPCORN_VENV_<NAME>."""

# As in environments.py: such a line pins a wheel to install without its dependencies.
_NO_DEPS = "# --no-deps "

def _run(ctx, *args):
    result = ctx.execute(args, timeout = 3600)
    if result.return_code:
        fail(result.stdout + result.stderr)
    return result.stdout

def _venv(ctx):
    root = ctx.getenv("POPCORN_" + ctx.name.replace("~", "+").split("+")[-1].upper())
    if root:
        for lib in ctx.path(root + "/lib").readdir():
            lib.get_child("site-packages").readdir(watch = "yes")
    else:
        root = str(ctx.path("venv"))
        ctx.watch(ctx.attr.requirements)
        _run(ctx, ctx.getenv("POPCORN_PYTHON", "python3"), "-m", "venv", root)
        _run(ctx, root + "/bin/python", "-m", "pip", "install", "-r", ctx.path(ctx.attr.requirements))
        for line in ctx.read(ctx.attr.requirements).splitlines():
            if line.startswith(_NO_DEPS):
                _run(ctx, root + "/bin/python", "-m", "pip", "install", "--no-deps", line[len(_NO_DEPS):])

    # The package list is an input of each test, so a changed environment reruns them.
    python = root + "/bin/python"
    packages = _run(ctx, python, "-B", "-m", "pip", "list", "--format=freeze", "--disable-pip-version-check")
    ctx.file("env.txt", python + "\n" + packages)
    ctx.file("BUILD.bazel", 'exports_files(["env.txt"])\n')

venv = repository_rule(_venv, attrs = {"requirements": attr.label(mandatory = True)})
