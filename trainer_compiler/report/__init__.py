"""What a build decided and predicts.

`figures` reads a plan into the contents of report.json. Every other form is made from those contents alone,
so that a package can be reported on without its specs or its plan.
"""

from typing import Any

FORMAT_VERSION = 1

Report = dict[str, Any]
Row = dict[str, Any]
