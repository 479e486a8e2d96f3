"""The client's calls that list what a store holds."""

from collections.abc import Iterable
from typing import Any

from metrana.model.series import Scale
from metrana.query import checks
from metrana.query.catalog import Catalog
from metrana.query.connection import Connected
from metrana.query.scope import Scope
from metrana.query.selections import AttributeFilter, Environments, MetricFilter, Runs
from metrana.query.sql import definitions, envs
from metrana.query.sql import runs as run_sql
from metrana.query.sql.attributes import EnvironmentAttributes
from metrana.query.sql.definitions import AttributeDefinition, MetricDefinition, SeriesDefinition
from metrana.store.tables import runs as runs_table


class Discovery(Connected):
    def fetch_workspaces(self) -> list[str]:
        """The names of the workspaces that have a run."""
        return self._answer(None, lambda scope: definitions.distinct_names(scope, runs_table.c.workspace))

    def fetch_projects(self, *, project_name: str | None = None) -> list[str]:
        """The names of the workspace's projects that have a run."""
        c = runs_table.c
        return self._answer(
            project_name, lambda scope: definitions.distinct_names(scope, c.project, c.workspace == scope.workspace)
        )

    def list_experiments(self, *, project_name: str | None = None) -> list[str]:
        """The names of the project's experiments."""
        return self._answer(
            project_name, lambda scope: definitions.distinct_names(scope, runs_table.c.experiment, scope.in_project)
        )

    def list_run_attributes(
        self, run: str, *, filter: AttributeFilter | None = None, project_name: str | None = None
    ) -> dict[str, Any]:
        """A run's attributes by path: its config under `config/`, and its name, status and tags under `sys/`."""
        return self._answer(project_name, lambda scope: definitions.run_attributes(scope, scope.run(run), filter))

    def list_metric_definitions(
        self,
        runs: Runs = None,
        *,
        prefixes: str | Iterable[str] | None = None,
        regex: str | None = None,
        scales: Scale | str | Iterable[Scale | str] | None = None,
        project_name: str | None = None,
    ) -> list[MetricDefinition]:
        """The run-level metrics of some runs, or of the whole project. `scales` asks for others."""
        wanted = MetricFilter(prefixes, regex, scales or Scale.ML_STEP)
        return self._answer(
            project_name,
            lambda scope: definitions.of_metrics(Catalog(scope, _ids(scope, runs), wanted.scales).everything(), wanted),
        )

    def list_rl_env_attributes(
        self,
        run: str,
        environment: str,
        *,
        episode: int | None = None,
        filter: AttributeFilter | None = None,
        project_name: str | None = None,
    ) -> dict[str, Any]:
        """An environment's attributes by path, as of an episode; by default the latest ones."""
        return self._answer(
            project_name,
            lambda scope: definitions.environment_attributes(
                scope, _environment_id(scope, run, environment), episode, filter
            ),
        )

    def list_rl_env_attribute_definitions(
        self,
        run: str,
        *,
        environment: str | None = None,
        filter: AttributeFilter | None = None,
        project_name: str | None = None,
    ) -> list[AttributeDefinition]:
        """The paths and kinds of attributes in a run's environments, or in one of them."""

        def read(scope: Scope) -> list[AttributeDefinition]:
            only = None if environment is None else _environment_id(scope, run, environment)
            return definitions.of_attributes(EnvironmentAttributes(scope, [scope.run(run).id], only), filter)

        return self._answer(project_name, read)

    def list_rl_env_attribute_definitions_across_runs(
        self, runs: Runs, *, filter: AttributeFilter | None = None, project_name: str | None = None
    ) -> list[AttributeDefinition]:
        """The paths and kinds of attributes in any environment of these runs."""
        return self._answer(
            project_name,
            lambda scope: definitions.of_attributes(EnvironmentAttributes(scope, _ids(scope, runs)), filter),
        )

    def list_rl_env_metric_definitions(
        self,
        run: str,
        *,
        environments: Environments = None,
        prefixes: str | Iterable[str] | None = None,
        regex: str | None = None,
        scales: Scale | str | Iterable[Scale | str] | None = None,
        project_name: str | None = None,
    ) -> list[MetricDefinition]:
        """The metrics of a run's environments, or of some of them."""
        wanted = MetricFilter(prefixes, regex, scales)

        def read(scope: Scope) -> list[MetricDefinition]:
            stored = scope.run(run)
            series = Catalog(scope, [stored.id]).everything()
            if environments is not None:
                series = definitions.logged_in(scope, series, list(envs.select(scope, stored, environments, None)))
            return definitions.of_metrics(series, wanted)

        return self._answer(project_name, read)

    def list_rl_env_metric_definitions_across_runs(
        self,
        runs: Runs,
        *,
        prefixes: str | Iterable[str] | None = None,
        regex: str | None = None,
        scales: Scale | str | Iterable[Scale | str] | None = None,
        project_name: str | None = None,
    ) -> list[MetricDefinition]:
        """The metrics of any environment of these runs."""
        wanted = MetricFilter(prefixes, regex, scales)
        return self._answer(
            project_name, lambda scope: definitions.of_metrics(Catalog(scope, _ids(scope, runs)).everything(), wanted)
        )

    def list_rl_env_series(self, run: str, *, project_name: str | None = None) -> list[SeriesDefinition]:
        """Each series of a run's environments, with its labels."""
        return self._answer(
            project_name,
            lambda scope: [
                SeriesDefinition(one.identity.metric, one.identity.scale, one.labels, one.episodic)
                for one in Catalog(scope, [scope.run(run).id]).everything()
            ],
        )


def _ids(scope: Scope, runs: Runs) -> list[int]:
    return [run.id for run in run_sql.select(scope, runs)]


def _environment_id(scope: Scope, run: str, environment: str) -> int:
    (id_,) = envs.select(scope, scope.run(run), checks.text(environment, "environment"), None)
    return id_
