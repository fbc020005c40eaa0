"""The entry point through which `opentelemetry-instrument` starts the taps."""

from . import import_hook


class Instrumentor:
    """Has the one method that OpenTelemetry's loader calls, so that it needs no such package."""

    def instrument(self, **_: object) -> None:
        """Watch for the runtimes. The environment says where their calls are sent."""
        import_hook.start()
