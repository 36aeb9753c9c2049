"""Where the templates and bundled specs are: inside an installed wheel, or beside a checkout's package."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_assets" if (_PACKAGE / "_assets").is_dir() else _PACKAGE.parent

PYPROJECT = _ROOT / "pyproject.toml"
TEMPLATES = _ROOT / "templates"
INCLUDE = TEMPLATES / "include"
MODEL_SPECS = _ROOT / "model_specs"
HARDWARE_SPECS = MODEL_SPECS / "hardware"
