"""What a `Run` is, apart from its logging calls: its names, and what it pickles to."""

from typing import Any

from metrana.write.control import RunControl
from metrana.write.handle import Handle
from metrana.write.sending.writer import Writer


class RunBase:
    def __init__(self, name: str, handle: Handle | None = None, writer: Writer | None = None) -> None:
        self._name = name
        self._control = RunControl(handle, writer)

    @property
    def name(self) -> str:
        """The run's name."""
        return self._name if self.disabled else self._control.handle.name

    @property
    def project_name(self) -> str:
        """The project that holds the run."""
        return "default" if self.disabled else self._control.handle.project

    @property
    def workspace_name(self) -> str:
        """The workspace that holds the project."""
        return "default" if self.disabled else self._control.handle.workspace

    @property
    def disabled(self) -> bool:
        """Whether every call does nothing."""
        return self._control.disabled

    @property
    def closed(self) -> bool:
        """Whether this object has been closed. Other processes may still be writing to the run."""
        return self._control.closed

    def __repr__(self) -> str:
        return f"Run({self.name!r}, {'disabled=True' if self.disabled else f'store={str(self._control.location)!r}'})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._control.writer is not None:
            self._control.writer.resumption.handed_out = True
        return type(self), (self.name, None if self.disabled else self._control.handle)
