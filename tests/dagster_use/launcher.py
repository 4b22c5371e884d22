"""A launcher that reports health as the one for Kubernetes does: it knows only its own runs."""

from dagster import DefaultRunLauncher
from dagster._core.launcher import CheckRunHealthResult, WorkerStatus


class HealthCheckingLauncher(DefaultRunLauncher):
    supports_check_run_worker_health = True

    @classmethod
    def from_config_value(cls, inst_data, config_value):
        return cls(inst_data=inst_data)

    def check_run_worker_health(self, run):
        is_ours = "dagster/grpc_info" in run.tags
        return CheckRunHealthResult(WorkerStatus.RUNNING if is_ours else WorkerStatus.NOT_FOUND)
