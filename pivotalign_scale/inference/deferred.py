"""Import one module as soon as another has been imported, without paying for either until then."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def import_after(trigger: str, module: str) -> None:
    if trigger in sys.modules:
        import_module(module)
    else:
        sys.meta_path.insert(0, _Watcher(trigger, module))


class _Watcher:
    def __init__(self, trigger: str, module: str) -> None:
        self.trigger, self.module = trigger, module

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == self.trigger else None
        if spec:
            execute = spec.loader.exec_module

            def execute_then_import(loaded: ModuleType) -> None:
                execute(loaded)
                import_module(self.module)

            spec.loader.exec_module = execute_then_import
        return spec
