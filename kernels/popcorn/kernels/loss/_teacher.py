"""The frozen model that a student is distilled from."""

from dataclasses import dataclass
from typing import ClassVar

from popcorn import Activation, Projection


@dataclass(frozen=True)
class TeacherStates(Activation):
    usually_frozen: ClassVar[bool] = True


@dataclass(frozen=True)
class TeacherHead(Projection):
    usually_frozen: ClassVar[bool] = True
