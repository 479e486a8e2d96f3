import numpy as np
import pytest
from fastapi.testclient import TestClient

import metrana
from metrana.model.video import Video
from metrana.server import create_app

FILM = Video(np.random.default_rng(0).bytes(2_200_000), "mp4", 5.0, 6)
EPISODE = {"run": "a run & more", "environment": "env-0", "episode": "0"}


@pytest.fixture(scope="module")
def http(new_store):
    store = new_store()
    seen = np.array([[[1, 2]], [[np.nan, 4]], [[5, -np.inf]]], np.float32)
    with metrana.init(EPISODE["run"], store=store) as run:
        traces = {"seen": seen, "id": np.full((3, 1), 2**60), "wide": np.zeros((3, 1, 40))}
        options = {"traces": traces, "finals": {"seen": seen + 1}, "attributes": {"map": ["maze"]}}
        run.log_rollout([[1], [2], [3]], [[0], [0], [1]], rl_step=0, time_axis=0, **options)
        run.log_text("said", "<b>hello</b>", env_id="env-0", env_step=1)
        run.log_video("camera/left", FILM, env_id="env-0", env_step=2, labels={"agent": "red"})
    with TestClient(create_app(store, max_points=100), base_url="http://localhost") as client:
        yield client


def ask(http, route, status=200, **body):
    response = http.post(f"/v1/{route}:get", json={**EPISODE, **body})
    assert response.status_code == status, response.text
    return response.json()


def test_an_episode(http):
    episode = ask(http, "rl-episode")
    assert episode["series"] == [{"name": "reward", "envSteps": ["0", "1", "2"], "values": [1, 2, 3]}]
    assert {"name": "episode_reward", "value": 6} in episode["results"]
    assert episode["attributes"] == [{"path": "map", "stringValue": "maze"}]
    assert episode["texts"] == [{"name": "said", "envStep": "1", "text": "<b>hello</b>"}]
    seen = {"name": "seen", "dtype": "float32", "shape": ["3", "2"], "firstStep": "0", "lastStep": "2"}
    assert seen in episode["traces"]
    assert "no episode 7" in ask(http, "rl-episode", 404, episode=7)["message"]


def test_a_trace(http):
    assert ask(http, "rl-episode-trace", name="seen", fromStep=1) == {
        "dtype": "float32",
        "shape": ["2", "2"],
        "envSteps": ["1", "2"],
        "values": ["NaN", 4, 5, "-Infinity"],
        "finalValues": [6, "-Infinity"],
    }
    assert ask(http, "rl-episode-trace", name="id", toStep=0)["values"] == [str(2**60)]
    assert "Did you mean 'seen'" in ask(http, "rl-episode-trace", 404, name="sen")["message"]
    assert "the limit is 100" in ask(http, "rl-episode-trace", 400, name="wide")["message"]


@pytest.mark.parametrize(
    ("asked", "status", "start", "end"),
    [
        ("", 200, 0, None),
        ("bytes=0-", 206, 0, 2_200_000),
        ("bytes=1048570-1048580", 206, 1048570, 1048581),
        ("bytes=2097152-9999999", 206, 2097152, 2_200_000),
        ("bytes=-10", 206, 2_199_990, 2_200_000),
        ("bytes=0-1,5-6", 200, 0, None),
        ("bytes=2200000-", 416, 0, 0),
    ],
)
def test_a_video_is_served_in_ranges(http, asked, status, start, end):
    (video,) = ask(http, "rl-episode")["videos"]
    response = http.get(f"/{video['url']}", headers={"Range": asked})
    assert (response.status_code, response.content == FILM.data[start:end]) == (status, True)
    if status == 206:
        assert response.headers["content-range"] == f"bytes {start}-{end - 1}/2200000"
        assert response.headers["content-type"] == video["mediaType"] == "video/mp4"


def test_an_unknown_video_is_not_found(http):
    assert http.get("/v1/rl-episode-video", params={**EPISODE, "name": "camera"}).status_code == 404
