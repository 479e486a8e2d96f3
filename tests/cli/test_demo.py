import metrana
from metrana.cli import demo_runs
from metrana.query import QueryClient, RLStep, RLStepRange
from tests.cli.test_commands import invoke

RETURNS = "episode_reward(scale=EPISODE):avg"


def test_the_demo_learns_and_its_dip_has_a_cause(tmp_path):
    store = tmp_path / "demo.db"
    for name in set(demo_runs.RUNS) - {"cartpole"}:
        metrana.init(name, store=store).close()
    result = invoke("demo", store)
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.count("already there") == 5
    assert f"metrana ui --store {store}" in result.stdout

    with QueryClient(store) as client:
        curve = client.aggregate_rl_episodes("cartpole", RETURNS, RLStepRange())["avg"]
        odd = client.fetch_rl_envs("cartpole", at=RLStep(33), filter='attr(firmware) == "2.0-beta"')
        worst = client.fetch_rl_envs("cartpole", at=RLStep(33), order_by=RETURNS, max_environments=4, completed=True)
        evaluation = client.aggregate_rl_episodes(
            "cartpole", "episode_reward(scale=EPISODE, filter=(evaluation=true)):avg"
        )
        not_finite = client.find_non_finite("cartpole", max_rows=1000)
        finding = client.explain("cartpole").findings.iloc[0]
        example = client.fetch_episode("cartpole", finding["environment_id"], finding["episode"])
        agents = client.aggregate_rl_episodes("duel", RETURNS, group_by="label(agent)")["avg"]
        sums = client.aggregate_rl_episodes("sums", RETURNS, RLStepRange())["avg"]
        answers = client.fetch_rl_episodes("sums", filter='text(completion) CONTAINS "Answer:"')

    assert curve[48] > 3 * curve[1]
    assert curve[33] < 0.7 * min(curve[28], curve[44])
    planted = {f"env-{slot}" for slot in demo_runs.FAULTY_SLOTS}
    assert set(odd["environment_id"]) == set(worst["environment_id"]) == set(not_finite["environment_id"]) == planted
    assert evaluation["episodes"].item() >= 18
    assert finding["condition"] in ('attr(firmware) == "2.0-beta"', 'attr(firmware) != "1.4"')
    assert {"observation", "action", "terms/tilt"} <= set(example.traces)
    assert example.videos["camera"].frames == len(example.texts["motor"]) == len(example.steps)
    assert agents["red"] == -agents["blue"] > 1
    assert sums.iloc[-1] > 1.5 * sums.iloc[0]
    assert len(answers) > 100
