"""The results that the API returns."""

from typing import Any

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.results import Ranked
from orchestrator.report.formats import document_of, records


class Results(Ranked):
    """A sequence of trials, best first. A notebook shows it as the ranked table."""

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each trial, and the columns of `--format csv`."""
        try:
            import pandas
        except ImportError:
            raise OrchestratorError(
                "to_dataframe() needs pandas: install the extra `track`"
            ) from None
        return pandas.DataFrame(records(self))

    def _repr_html_(self) -> str:
        from orchestrator.report.page import notebook_table

        return notebook_table(document_of(self))
