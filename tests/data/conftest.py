import pytest

from tests.tables import as_text, write


@pytest.fixture
def table(tmp_path):
    """A file of 12 rows, in which each column repeats its values."""

    def table(name="t.csv", **columns):
        columns = {"site": "aab", "outcome": "01", "v": "1234"} | columns
        rows = [[values[i % len(values)] for values in columns.values()] for i in range(12)]
        return write(tmp_path / name, as_text([list(columns), *rows], ";"))

    return table
