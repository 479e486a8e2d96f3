from metrana.query import QueryClient, SeriesQuery


def curves(run, **scope):
    """Each of a run's own series, as `{step: value}`."""
    with QueryClient(**scope) as client:
        names = {one.metric_name for one in client.list_metric_definitions(run)}
        frames = [client.fetch_float_series(run, SeriesQuery(name)) for name in names]
    return {key: frame[key].dropna().droplevel("run").to_dict() for frame in frames for key in frame}


def attributes(run, prefix, **scope):
    with QueryClient(**scope) as client:
        everything = client.list_run_attributes(run)
    return {path.removeprefix(prefix): value for path, value in everything.items() if path.startswith(prefix)}


def statuses(**scope):
    with QueryClient(**scope) as client:
        return client.fetch_runs(include_siblings=True).set_index("name")["status"].to_dict()


def line(steps, value):
    return dict.fromkeys(steps, float(value))
