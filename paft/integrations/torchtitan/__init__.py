"""torchtitan's trainer as a paft job. See docs/torchtitan.md."""

from importlib import metadata

_WORKS = "0.3"


def require_version() -> None:
    """Before torchtitan is imported, as another version may fail in that."""
    try:
        found = metadata.version("torchtitan")
    except metadata.PackageNotFoundError:
        found = ""
    if not found.startswith(f"{_WORKS}."):
        cause = f"paft cannot drive torchtitan {found}" if found else "torchtitan is not installed"
        raise SystemExit(
            f"{cause}; the versions {_WORKS}.x work: pip install 'torchtitan=={_WORKS}.*'"
        )
