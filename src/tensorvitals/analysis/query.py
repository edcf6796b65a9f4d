"""Runs SQL over a run, with DuckDB reading the sealed files in place."""

import re
from pathlib import Path

import duckdb
import pyarrow as pa

from tensorvitals.analysis.arrow_tables import finding_table, plain_table
from tensorvitals.analysis.findings import findings_of
from tensorvitals.analysis.rank_merging import grad_norms
from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.format.layout import NO_LIMIT
from tensorvitals.store.read.source import TableSource

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # A query that is too large for memory must not leave files in the working directory.
    "temp_directory": "",
}
_MAX_TRIES = 10


def run_sql(reader: RunSource, query: str) -> pa.Table:
    if not isinstance(query, str) or not query.strip():
        raise UsageError(f"The query must be SQL, such as 'select * from metrics', not {query!r}.")
    for _ in range(_MAX_TRIES):
        files: list[Path] = []
        try:
            with duckdb.connect(config=_SETTINGS) as database:
                database.execute("set enable_progress_bar = false")
                findings = findings_of(reader) if "findings" in query.lower() else []
                database.register("findings", finding_table(findings))
                for table in ("metrics", "stats", "timings"):
                    # Verifying a table's files takes time, so skip tables that the query does not
                    # name.
                    sources = reader.sources(table) if table in query.lower() else []
                    if sources and table == "metrics" and (norms := grad_norms(reader)).num_rows:
                        sources.append(TableSource([], [norms], NO_LIMIT))
                    files += [file for source in sources for file in source.files]
                    _create_view(database, table, sources)
                result = database.sql(query)
                if result is None:
                    return pa.table({})
                # `pa.table` would import pandas, to check whether the result is a DataFrame.
                return pa.RecordBatchReader.from_stream(result).read_all()
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            # Retry if a live run's writer has merged one of the files in the meantime.
            if all(file.exists() for file in files):
                raise UsageError(
                    f"The query failed. {error}\nThe views are metrics, stats, timings and "
                    "findings; `describe stats` lists the columns of one."
                ) from None
    raise ReadError(f"{reader.path} changes faster than this query reads it. Ask for fewer steps.")


def _create_view(
    database: duckdb.DuckDBPyConnection, table: str, sources: list[TableSource]
) -> None:
    selects = [f"select * from _{table}"]
    database.register(f"_{table}", plain_table(schemas.join([], table)))
    for number, source in enumerate(sources):
        current = f"where step < {source.superseded_from}"
        if source.files:
            paths = ", ".join(map(_quoted, source.files))
            # By name, so that a column that older files lack is null there.
            options = "hive_partitioning=false, union_by_name=true"
            selects.append(f"select * from read_parquet([{paths}], {options}) {current}")
        if source.live_rows:
            name = f"_{table}_{number}"
            database.register(name, plain_table(schemas.join(source.live_rows, table)))
            selects.append(f"select * from {name} {current}")
    database.execute(f"create view {table} as {' union all by name '.join(selects)}")


def _quoted(path: Path) -> str:
    # DuckDB treats every path as a glob.
    literal = re.sub(r"[*?[]", r"[\g<0>]", str(path))
    return "'" + literal.replace("'", "''") + "'"
