"""What pytest loads in every run, of any release. The plugin itself is imported only if it is asked for."""

import contextlib
import inspect
from collections.abc import Generator
from typing import Any

import pytest

# pluggy has had `wrapper` since 1.2, and may yet drop what came before it.
HAS_WRAPPERS = "wrapper" in inspect.signature(pytest.hookimpl).parameters
AS_WRAPPER: Any = {"wrapper" if HAS_WRAPPERS else "hookwrapper": True}


def pytest_addoption(parser: Any) -> None:
    group = parser.getgroup("genscope")
    group.addoption(
        "--genscope",
        action="store_true",
        help="record each test, and fail it if genscope finds an error or its verdict is incomplete",
    )
    group.addoption(
        "--genscope-verify", action="store_true", help="like --genscope, with no limit on the reference's time"
    )


def plugin_if_asked(config: Any, options: Any) -> Any:
    if not (getattr(options, "genscope", False) or getattr(options, "genscope_verify", False)):
        return None
    if not (HAS_WRAPPERS and hasattr(pytest, "StashKey")):
        import pluggy

        raise pytest.UsageError(
            f"--genscope needs pytest 7 and pluggy 1.2, or later ones. This is pytest {pytest.__version__} with "
            f"pluggy {pluggy.__version__}. Upgrade them with: pip install --upgrade pytest pluggy"
        )
    from .recording.pytest_plugin import plugin_of

    return plugin_of(config, options)


@pytest.hookimpl(**AS_WRAPPER, trylast=True)  # type: ignore[untyped-decorator]
def pytest_load_initial_conftests(early_config: Any) -> Generator[None, Any, Any]:
    plugin = plugin_if_asked(early_config, early_config.known_args_namespace)
    with contextlib.nullcontext() if plugin is None else plugin.before_collection():
        return (yield)


def pytest_configure(config: Any) -> None:
    config.addinivalue_line("markers", "genscope_allow(*rules): findings of these rules do not fail the test")
    if (plugin := plugin_if_asked(config, config.option)) is not None:
        config.pluginmanager.register(plugin)
