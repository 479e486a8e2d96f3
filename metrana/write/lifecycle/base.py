"""What a `Run` is, apart from its logging calls: its names, and what it pickles to."""

from collections.abc import Callable
from typing import Any

from metrana.write.control import RunControl
from metrana.write.handle import Handle
from metrana.write.sending.writer import Writer

# The names from before `RunControl`, until their users have switched.
_FORWARDED = "active close describe last_point last_value location log_env_attributes log_results relay_through reopen secure set_status uid writer handle".split()  # noqa: E501, SIM905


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

    def __getattr__(self, name: str) -> Any:
        if name[1:] in _FORWARDED and name[0] == "_":
            return getattr(self._control, name[1:])
        raise AttributeError(f"'Run' object has no attribute {name!r}")

    def _add_flush_hook(self, hook: Callable[[], None]) -> None:
        self._control.attach(_Hook(hook))

    def _remove_flush_hook(self, hook: Callable[[], None]) -> None:
        backlogs = self._control._backlogs
        backlogs[:] = [other for other in backlogs if getattr(other, "hook", None) != hook]


class _Hook:
    def __init__(self, hook: Callable[[], None]) -> None:
        self.hook = hook

    def drain(self, calls: Any, ending: bool) -> None:
        self.hook()
