"""Small projects with one edit each, written as `<<before|after>>`. A line `--- name` starts another file."""

import contextlib
import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import plugging

PRELUDE = "import functools, logging, warnings\nimport numpy as np\nimport torch\n"

# What source alone can show, so both for registered functions and for adapters.
HARMLESS = {
    "comments, docstrings and layout": 'def entry(x):\n    <<|"""Why."""\n\n    >>return x  <<|# because>>',
    "an error's message": """
def entry(x):
    if x.dim() > 2:
        raise ValueError(<<"too many"|f"got {x.dim()} of {list(x.shape)}: " + HINT>>)
    return x
HINT = "reshape it"
""",
    "a message in a variable": """
def entry(x):
    why = <<"bad"|f"{x.shape} is bad">>
    assert x.dim(), why
    raise TypeError(f"entry: {why}")
""",
    "an assertion's message": 'def entry(x):\n    assert x.dim()<<|, "needs an axis">>\n    return x',
    "a warning": 'def entry(x):\n    warnings.warn(<<"slow"|"this is slow", stacklevel=2>>)\n    return x',
    "logging": 'log = logging.getLogger(__name__)\ndef entry(x):\n    <<pass|log.info("got %s", x)>>\n    return x',
    "locals": """
def entry(x):
    <<a, b|left, right>> = x.chunk(2)
    def <<inner|times>>(y):
        return y * <<b|right>>
    try:
        return [<<inner|times>>(<<r|row>>) for <<r|row>> in <<a|left>> if (<<n|size>> := len(x))], <<n|size>>
    except TypeError<<| as error>>:
        raise ValueError("no")<<| from error>>
""",
    "a helper's, its parameter's and a constant's name": """
<<_K|_FACTOR>> = 3
def <<_f|_scaled>>(<<a|value>>):
    return <<a|value>> * <<_K|_FACTOR>>
def entry(x):
    return <<_f|_scaled>>(x)
""",
    "a class's name": """
class <<_F|_Double>>(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x
def entry(x):
    return <<_F|_Double>>.apply(x)
""",
    "annotations": """
def wrapped(function):
    return functools.wraps(function)(lambda x: function(x))
K<<|: int>> = 2
@wrapped
def entry(x<<|: torch.Tensor>>)<<| -> "torch.Tensor">>:
    y<<|: torch.Tensor>> = x * K
    return y
""",
    "import aliases and order": """
<<import math
import torch.nn.functional as F|from torch.nn.functional import gelu
from math import sqrt as root>>
def entry(x):
    return <<F.gelu|gelu>>(x) * <<math.sqrt|root>>(2)
""",
    "moving a function, a class and a constant": """
<<K = 3
class Box:
    size = K
def helper(x):
    return x * Box.size|from .deep import helper>>
def entry(x):
    return helper(x)
--- deep/__init__.py
from .inner import helper
--- deep/inner.py
from .. import shapes
def helper(x):
    return x * shapes.Box.size
--- shapes.py
K = 3
class Box:
    size = K
""",
    "a core name's module": """
from popcorn<<|.errors>> import DispatchError
def entry(x):
    raise DispatchError("no")
""",
    "code that it does not reach": """
from . import tools
A, B = 1, <<2|3>>
def entry(x):
    return tools.used(x) + A
--- tools.py
def used(x):
    return x
def unused(x):
    return <<x|-x>>
""",
}

HARMFUL = {
    "arithmetic": "def entry(x):\n    return x <<+|->> 1",
    "a constant": "K = <<1|1.0>>\ndef entry(x):\n    return x * K",
    "a default": "def f(x, k=<<1|2>>):\n    return x * k\ndef entry(x):\n    return f(x)",
    "which local": "def entry(x):\n    a, b = x.chunk(2)\n    return <<a - b|b - a>>",
    "a local that hides a global": "k = 2\ndef entry(x):\n    <<j|k>> = 3\n    return x * k",
    "a comprehension's variable": "def entry(x):\n    i = 0\n    return [x * i for <<j|i>> in range(3)]",
    "swapped bodies": """
def <<f|g>>(x):
    return x + 1
def <<g|f>>(x):
    return x * 2
def entry(x):
    return f(g(x))
""",
    "swapped constants": "A, B = <<1, 2|2, 1>>\ndef entry(x):\n    return x * A + B",
    "which shared list": """
A, B = [0], [0]
def put(x):
    A[0] = x
def entry(x):
    put(x)
    return <<A|B>>[0]
""",
    "which variable": """
A = 0
B = 0
def put(x):
    global A
    A = x
def entry(x):
    put(x)
    return <<A|B>>
""",
    "parameters passed by keyword": """
def f(<<a, b|b, a>>):
    return <<a - b|b - a>>
def entry(x):
    return f(a=x, b=1)
""",
    "parameters passed through a partial": """
def f(<<a, b|b, a>>):
    return <<a - b|b - a>>
def entry(x):
    return functools.partial(f, **{"a": x, "b": 1})()
""",
    "a name that a decorator reads": """
def by_name(function):
    return lambda x: getattr(torch, function.__name__)(x)
@by_name
def <<sin|cos>>(x): ...
def entry(x):
    return <<sin|cos>>(x)
""",
    "annotations that a decorator reads": """
def coerced(function):
    return lambda x: function(function.__annotations__["x"](x))
@coerced
def entry(x: <<float|int>>):
    return x
""",
    "locals by name": 'def entry(x):\n    <<a, b|b, a>> = x, -x\n    return locals()["a"]',
    "a global by name": 'K = <<1|2>>\ndef entry(x):\n    return x * globals()["K"]',
    "eval": 'K = <<1|2>>\ndef entry(x):\n    return eval("x * K")',
    "a string that is no message": 'def entry(x):\n    how = "<<ij -> i|ij -> j>>"\n    return torch.einsum(how, x)',
    "an exception's type": 'def entry(x):\n    raise <<ValueError|KeyError>>("no")',
    "an effect in a message": 'def entry(x):\n    print(f"{x.add_(<<1|2>>)}")\n    return x',
    "an assertion": 'def entry(x):\n    assert x.dim() > <<1|2>>, "no"\n    return x',
    "a message that is read back": """
def check(x):
    raise ValueError("<<too wide|too long>>")
def entry(x):
    try:
        check(x)
    except ValueError as error:
        return x if "wide" in str(error) else -x
""",
    "a constexpr": "def f(x, k<<|: 'tl.constexpr'>>):\n    return x\ndef entry(x):\n    return f(x, 1)",
    "a named tuple's fields": """
from typing import NamedTuple
class Pair(NamedTuple):
    <<a|b>>: int
    <<b|a>>: int
def entry(x):
    return Pair(x, 1).a
""",
    "a dataclass's fields": """
import dataclasses
@dataclasses.dataclass
class Pair:
    <<a|b>>: int
    <<b|a>>: int
def entry(x):
    return Pair(x, 1).a
""",
    "a library function behind an alias": "from torch import <<sin|cos>> as f\ndef entry(x):\n    return f(x)",
    "a library's module behind an alias": """
import <<torch|torch.linalg>> as m
def entry(x):
    return m.norm(x, 2)
""",
    "a helper imported inside the function": """
def entry(x):
    from .tools import f
    return f(x)
--- tools.py
def f(x):
    return <<x|-x>>
""",
    "a module imported inside the function": """
def entry(x):
    import project.tools
    return project.tools.K * x
--- tools.py
K = <<1|2>>
""",
    "import_module": """
import importlib
def entry(x):
    return importlib.import_module("project.tools").K * x
--- tools.py
K = <<1|2>>
""",
    "its own module, from sys.modules": """
import sys
K = <<1|2>>
def entry(x):
    return sys.modules[__name__].K * x * ("triton" in sys.modules)
""",
    "getattr on a module": """
from . import tools
def entry(x):
    return getattr(tools, "f" + "1")(x)
--- tools.py
def f1(x):
    return <<x|-x>>
""",
    "a patched module": """
from . import tools
tools.K = <<2|3>>
def entry(x):
    return tools.f(x)
--- tools.py
K = 1
def f(x):
    return x * K
""",
    "a numpy array": "K = np.array([1.0, <<2|3>>])\ndef entry(x):\n    return x * torch.from_numpy(K)",
    "a numpy scalar": "K = np.float32(<<2|3>>)\ndef entry(x):\n    return x * float(K)",
    "a large tensor": "K = torch.ones(10**5).bfloat16()\nK[-1] = <<2|3>>\ndef entry(x):\n    return x * K",
    "a fraction": "import fractions\nK = fractions.Fraction(1, <<2|3>>)\ndef entry(x):\n    return x * float(K)",
    "a set of dtypes' pairs": "S = {(1, 'a'), (<<2|3>>, 'b')}\ndef entry(x):\n    return x * ((2, 'b') in S)",
    "a decorator": "def twice(f):\n    return lambda x: <<2|3>> * f(x)\n@twice\ndef entry(x):\n    return x",
    "a library's decorator": """
def f(x):
    return x @ x
entry = torch.autocast("cpu", enabled=<<False|True>>)(f)
""",
    "vmap": "entry = torch.vmap(torch.sum, in_dims=<<0|1>>)",
    "a closure": "def make(k):\n    return lambda x: x * k\nentry = make(<<1|2>>)",
    "a partial": "entry = functools.partial(torch.add, other=<<1|2>>)",
    "two lambdas on a line": "other, entry = (lambda x: x), (lambda x: <<x|-x>>)",
    "a cached helper": "@functools.cache\ndef k():\n    return <<1|2>>\ndef entry(x):\n    return x * k()",
    "singledispatch": """
@functools.singledispatch
def f(x): ...
@f.register(torch.Tensor)
def _(x):
    return <<x|-x>>
def entry(x):
    return f(x)
""",
    "a function's attribute": "def f(x):\n    return x * f.k\nf.k = <<1|2>>\ndef entry(x):\n    return f(x)",
    "a table": 'T = {"a": torch.<<sin|cos>>}\ndef entry(x):\n    return T["a"](x)',
    "a table that a decorator fills": """
T = {}
def listed(f):
    T["a"] = f
@listed
def f(x):
    return <<x|-x>>
def entry(x):
    return T["a"](x)
""",
    "a module's setting": 'entry = torch.nn.GELU(<<"none"|"tanh">>)',
    "a module's weight": """
entry = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
torch.nn.init.constant_(entry[0].weight, <<1|2>>)
""",
    "a module's forward": """
class M(torch.nn.Module):
    def forward(self, x):
        return <<x|-x>>
entry = M()
""",
    "a private class attribute": "class C:\n    _k = [<<1|2>>]\ndef entry(x):\n    return x * C._k[0]",
    "a base class's cached property": """
class Base:
    @functools.cached_property
    def k(self):
        return <<1|2>>
class C(Base): ...
def entry(x):
    return x * C().k
""",
    "slots": """
class C:
    __slots__ = ("k",)
c = C()
c.k = <<1|2>>
def entry(x):
    return x * c.k
""",
    "an enum": "import enum\nclass E(enum.IntEnum):\n    A = <<1|2>>\ndef entry(x):\n    return x * E.A",
    "a context variable's default": """
import contextvars
K = contextvars.ContextVar("k", default=<<1|2>>)
def entry(x):
    return x * K.get()
""",
    "an autograd function's backward": """
class F(torch.autograd.Function):
    @staticmethod
    def backward(ctx, g):
        return <<g|-g>>
entry = F.apply
""",
    "torch.compile": "@torch.compile(backend='eager')\ndef entry(x):\n    return <<x|-x>>",
    "a compiled module": "entry = torch.compile(torch.nn.Softmax(<<0|1>>), backend='eager')",
    "TorchScript": """
def f(x):
    return <<x|-x>>
with warnings.catch_warnings(action="ignore"):
    @torch.jit.script
    def entry(x):
        return f(x)
""",
    "generated code": 'exec("def entry(x): return x * <<1|2>>")',
    "a source file that it reads": """
import pathlib
def entry(x):
    return x * len(pathlib.Path(__file__).with_name("kernel.cu").read_text())
--- kernel.cu
<<a|ab>>
""",
    "a custom op's kernel": """
@torch.library.custom_op("edits::one", mutates_args=())
def entry(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
@entry.register_kernel("cpu")
def _(x):
    return x * <<1|2>>
""",
    "a custom op's backward": """
@torch.library.custom_op("edits::two", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
op.register_autograd(lambda ctx, g: <<g|-g>>)
def entry(x):
    return op(x)
""",
    "a custom op's backward, through torch.ops": """
from . import ops
def entry(x):
    return torch.ops.edits.three.default(x)
--- ops.py
import torch
@torch.library.custom_op("edits::three", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
def backward(ctx, g):
    return <<g|-g>>
torch.library.register_autograd("edits::three", backward)
""",
    "an op that a Library defines": """
from . import ops
entry = torch.ops.NAMESPACE.four
--- ops.py
import torch
from .tools import f
library = torch.library.Library("NAMESPACE", "FRAGMENT")
library.define("four(Tensor x) -> Tensor")
@torch.library.impl(library, "four", "CPU")
def _(x):
    return f(x)
def call(x):
    return torch.ops.NAMESPACE.four(x)
--- tools.py
def f(x):
    return <<x|-x>>
""",
    "a compiled extension": """
from . import fast
def entry(x):
    return x * fast.k()
--- fast.c
#include <Python.h>
static PyObject *k(PyObject *self, PyObject *none) { return PyLong_FromLong(<<1|2>>); }
static PyMethodDef methods[] = {{"k", k, METH_NOARGS}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", 0, 0, methods};
PyObject *PyInit_fast(void) { return PyModuleDef_Init(&module); }
""",
    "a shared library": """
import ctypes, os
k = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "plain.so")).k
def entry(x):
    return x * k()
--- plain.c
int k(void) { return <<1|2>>; }
""",
}


def files(project, edited):
    text = re.sub(r"<<(.*?)\|(.*?)>>(?!>)", lambda found: found[1 + edited], project, flags=re.DOTALL)
    # Spelled apart, or this file would count as code that defines ops there.
    text = text.replace("NAMESPACE", "edits_" + "by_hand")
    first, *others = re.split(r"^--- (\S+)\n", text, flags=re.MULTILINE)
    return {"__init__.py": "", "main.py": PRELUDE + first} | dict(zip(others[::2], others[1::2], strict=True))


def write(folder, project, edited=False):
    for name, text in files(project, edited).items():
        path = folder / "project" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if path.suffix == ".c":
            flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-o", f"{path.stem}.so"]
            compiler = shutil.which(os.environ.get("CXX", "g++"))
            assert compiler, "needs a C++ compiler"
            subprocess.run([compiler, "-x", "c", path.name, *flags], cwd=path.parent, check=True)
    return folder


@contextlib.contextmanager
def imported(folder):
    with plugging.on_path(folder):
        try:
            yield importlib.import_module("project.main")
        finally:
            if library := getattr(sys.modules.get("project.ops"), "library", None):
                library._destroy()
