"""What `explain` said of a scene, and whether that is right."""

from dataclasses import dataclass
from pathlib import Path

from layertap.analysis.explain_json import explanation
from layertap.cli.inputs.history_source import read_history

from .faults import FAULTS
from .scenes import Scene


def findings_in(capture: Path) -> list[dict]:
    """Return the findings that `layertap explain --json` prints."""
    return explanation(read_history(str(capture)))["findings"]


@dataclass(frozen=True)
class Outcome:
    scene: Scene
    layer: str | None
    """The layer that was slowed."""
    findings: list[dict]

    @property
    def is_right(self) -> bool:
        """Whether every staged cause was found, and the first finding is one of them."""
        wanted = FAULTS[self.scene.fault].right
        found = [{x for x in wanted if self._matches(f, x)} for f in self.findings]
        return bool(found and found[0] and set().union(*found) == set(wanted))

    @property
    def blames_innocent(self) -> bool:
        return any(finding["layer"] not in (None, self.layer) for finding in self.findings)

    @property
    def lacks_evidence(self) -> bool:
        """Whether a finding rests on no measurement of its cause."""
        return any(
            not f["evidence"]
            or f["cause"] == "unexplained"
            or (f["cause"] == "cpu_contention" and not f["kind"])
            for f in self.findings
        )

    def _matches(self, finding, wanted):
        cause, _, kind = wanted.partition(":")
        same_layer = finding["layer"] in (None, self.layer)
        return finding["cause"] == cause and kind in ("", finding["kind"]) and same_layer

    def __str__(self):
        said = ("/".join(filter(None, (f["cause"], f["kind"], f["layer"]))) for f in self.findings)
        return f"  {self.scene.name} ({self.layer or 'no layer'}): {', '.join(said) or 'nothing'}"
