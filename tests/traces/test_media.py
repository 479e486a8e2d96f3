import io
import threading
import tracemalloc

import av
import numpy as np
import pytest

import metrana
from metrana.model import video as videos
from metrana.query import Has, QueryClient, RLStepRange, TextFilter
from metrana.read.parser import parse_condition
from tests.traces.buffers import fetch, listed

HOSTILE = "<script>alert(1)</script> 100% '; DROP TABLE mt_texts; -- \r\n é😀"


def shades(count, shape=(33, 47, 3)):
    return (np.full(shape, 10 * index % 256, np.uint8) for index in range(count))


def brightness(video):
    with av.open(io.BytesIO(video.data)) as container:
        return [round(frame.to_ndarray(format="rgb24").mean() / 10) for frame in container.decode(video=0)]


def test_text_belongs_to_an_episode_or_a_step(store):
    with metrana.init("run", store=store) as run:
        with pytest.raises(metrana.MetranaValidationError, match="has no episode yet"):
            run.log_text("prompt", "early", env_id="env-0")
        run.log_rollout(np.ones((2, 1)), np.ones((2, 1)), rl_step=0, time_axis=0)
        run.log_text("prompt", "draft", env_id="env-0")
        run.log_text("prompt", "again", env_id="env-0")
        run.flush()
        run.log_text("prompt", HOSTILE, env_id="env-0")
        run.log_text("said", ["a", "b"], env_id=["env-0"] * 2, episode=1, env_step=[0, 3], labels={"agent": "red"})
    episode = fetch(store, episode=1)
    assert episode.texts == {"prompt": HOSTILE, "said{agent=red}": {0: "a", 3: "b"}}
    assert fetch(store).texts == {}


@pytest.fixture(scope="module")
def answers(new_store):
    store = new_store()
    with metrana.init("run", store=store) as run:
        for number, texts in enumerate([["I cannot", "It is 4"], ["100% sure", "i CANNOT"], [HOSTILE, "It is 42"]]):
            traces = {"tokens": np.ones((2, 5), int)} if number == 1 else None
            run.log_rollout([number, 10 + number], [1, 1], rl_step=0, time_axis=None, env_id=["a", "b"], traces=traces)
            run.log_text("answer", texts, env_id=["a", "b"])
        run.log_text("note", "I cannot", env_id="b", episode=0, env_step=0)
        run.log_video("camera", shades(2), env_id="a", episode=2)
    return store


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (TextFilter("answer").contains("cannot"), "a0"),
        (TextFilter("answer").contains("0%"), "a1 a2"),
        (TextFilter("answer").contains_any(["sure", "42"]), "a1 b2"),
        (TextFilter("answer").contains_all(["It", "42"]), "b2"),
        (TextFilter("answer").matches(r"(?i)^i cannot|is \d$"), "a0 b0 b1"),
        (TextFilter("answer") == HOSTILE, "a2"),
        (TextFilter("note").exists(), "b0"),
        (Has("trace"), "a1 b1"),
        (Has("video") | ~Has("text"), "a2"),
        (~Has("trace") & ~TextFilter("answer").contains("It"), "a0 a2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_episodes_are_filtered_by_what_they_hold(answers, condition, expected):
    assert parse_condition(condition.render()) == condition
    assert listed(answers, condition) == {(place[0], int(place[1])) for place in expected.split()}


def test_curves_and_tables_take_those_filters(answers):
    with QueryClient(answers) as client:
        by_trace = client.aggregate_rl_episodes("run", "episode_reward(scale=EPISODE):sum", group_by="has(trace)")
        assert by_trace["episodes"].to_dict() == {False: 4, True: 2}
        curve = client.aggregate_rl_env_series("run", "reward(scale=ENV_STEP):sum", RLStepRange(), filter="has(trace)")
        assert curve["avg"].tolist() == [6]
        assert client.fetch_rl_envs("run", filter="has(video)")["environment_id"].tolist() == ["a"]
        with pytest.warns(metrana.NoMatchingSeriesWarning, match="Did you mean 'answer'"):
            assert client.fetch_rl_episodes("run", filter="text(answers) EXISTS").empty
        with pytest.raises(metrana.QueryValueError, match="cannot filter runs"):
            client.fetch_runs(filter="has(trace)")


@pytest.mark.parametrize("text", ["has(sound)", "has(trace) EXISTS", "text(a)", "text(a) > 1", "text(a) == 1", "f(a)"])
def test_a_wrong_test_of_content_is_refused(text):
    with pytest.raises(metrana.QueryValueError, match="cannot read the condition"):
        parse_condition(text)


def test_video_from_frames_arrays_and_a_loop(store):
    with metrana.init("run", store=store) as run:
        run.log_video("frames", shades(3), episode=0, env_id="env-0")
        run.log_video("frames", shades(12), episode=0, env_id="env-0", fps=12.5)
        run.log_video("grey", np.array(list(shades(4, (16, 16)))) / 255, episode=0, env_id="env-0", env_step=7)
        unclosed, frame = run.open_video("loop", episode=0, env_id="env-0"), np.zeros((16, 16, 4), np.uint8)
        for _ in range(5):
            unclosed.add(frame)
            frame += 10
    found = fetch(store).videos
    assert (found["frames"].fps, found["frames"].frames) == (12.5, 12)
    assert [brightness(one) for one in (found["frames"], found["grey"][7], found["loop"])] == [
        list(range(count)) for count in (12, 4, 5)
    ]
    assert not [thread for thread in threading.enumerate() if thread.name == "metrana-video"]


def test_a_file_is_kept_as_it_is_or_made_playable(file, tmp_path):
    playable = videos.encode(shades(6), 10).result().save(tmp_path / "playable.mp4")
    with av.open(str(tmp_path / "old.mp4"), "w") as container:  # as OpenCV writes by default
        stream = container.add_stream("mpeg4", 5, width=32, height=32)
        for frame in [*(av.VideoFrame.from_ndarray(shade) for shade in shades(6, (32, 32, 3))), None]:
            container.mux(stream.encode(frame))
    with metrana.init("run", store=file) as run:
        run.log_video("playable", playable, episode=0, env_id="env-0")
        run.log_video("old", str(tmp_path / "old.mp4"), episode=0, env_id="env-0")
    found = fetch(file).videos
    assert (found["playable"].data, found["playable"].frames) == (playable.read_bytes(), 6)
    assert (found["old"].fps, brightness(found["old"])) == (5, list(range(6))) and b"avc1" in found["old"].data


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_frames_may_have_their_channels_first(file, channels):
    frames = np.zeros((3, channels, 32, 48), np.uint8)
    frames[:, :, :, 24:] = 200
    with metrana.init("run", store=file) as run:
        run.log_video("camera", frames, episode=0, env_id="env-0")
    with av.open(io.BytesIO(fetch(file).videos["camera"].data)) as container:
        shown = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert shown.shape == (3, 32, 48, 3) and shown[:, :, :20].max() < 10 and shown[:, :, 28:].min() > 190


def test_a_quicktime_file_becomes_an_mp4_though_its_codec_is_playable(file, tmp_path):
    with av.open(str(tmp_path / "screen.mov"), "w") as container:
        stream = container.add_stream("libx264", 5, width=32, height=32, pix_fmt="yuv420p")
        for frame in [*(av.VideoFrame.from_ndarray(shade) for shade in shades(6, (32, 32, 3))), None]:
            container.mux(stream.encode(frame))
    with metrana.init("run", store=file) as run:
        run.log_video("screen", tmp_path / "screen.mov", episode=0, env_id="env-0")
    video = fetch(file).videos["screen"]
    assert (video.data[4:12], video.media_type, brightness(video)) == (b"ftypisom", "video/mp4", list(range(6)))


def test_only_a_few_frames_wait_in_memory(file, monkeypatch):
    monkeypatch.setattr(videos, "_WAITING_BYTES", 1_000_000)
    with metrana.init("run", store=file) as run:
        tracemalloc.start()
        run.log_video("camera", shades(100, (240, 320, 3)), episode=0, env_id="env-0")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 5e6 and fetch(file).videos["camera"].frames == 100  # of 23 MB


def test_bad_text_and_video_store_nothing(file, tmp_path):
    (tmp_path / "words.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with open(tmp_path / "huge.mp4", "wb") as huge:
        huge.truncate(videos.MAX_VIDEO_BYTES + 1)
    frame = np.zeros((8, 8, 3), np.uint8)
    with metrana.init("run", store=file) as run:
        run.log_text("kept", "", episode=0, env_id="env-0")
        for video, options, message in [
            (frame, {}, r"video has shape \[8, 8, 3\].*open_video"),
            ([frame, frame[:4]], {}, r"frame 1 has shape \[4, 8, 3\], but the first has \[8, 8, 3\]"),
            ([np.zeros((2, 8, 8))], {}, r"a frame has shape \[2, 8, 8\]"),
            ([frame + 2.0], {}, "floats from 0 to 1"),
            ([np.broadcast_to(frame[:1, :1], (5000, 5000, 3))], {}, "4,096 a side"),
            ([], {}, "no frames"),
            (5, {}, "frames or the path"),
            ([frame], {"fps": 0}, "fps must be"),
            (tmp_path / "words.mp4", {}, "cannot read"),
            (tmp_path / "absent.mp4", {}, "cannot read"),
            (tmp_path / "huge.mp4", {}, "larger than the limit"),
        ]:
            with pytest.raises(metrana.MetranaValidationError, match=message):
                run.log_video("camera", video, episode=0, env_id="env-0", **options)
        for text, ids, message in [
            ("x" * 10_000_001, "env-0", "the limit is 10,000,000"),
            (["fine", "a\0"], ["env-0", "env-1"], "NUL"),
            (["one"], ["env-0", "env-1"], r"text has shape \[1\], but env_id has shape \[2\]"),
            ("ab", ["env-0", "env-1"], "a string for each"),
        ]:
            with pytest.raises(metrana.MetranaValidationError, match=message):
                run.log_text("note", text, episode=0, env_id=ids)
    episode = fetch(file)
    assert (episode.texts, episode.videos) == ({"kept": ""}, {})


def test_a_video_that_outgrows_the_limit_is_reported_and_costs_nothing_else(file, monkeypatch, caplog):
    monkeypatch.setattr(videos, "MAX_VIDEO_BYTES", 100)
    with metrana.init("run", store=file) as run:
        run.log_video("camera", shades(1), episode=0, env_id="env-0")
        run.log_text("note", "kept", episode=0, env_id="env-0")
    assert "larger than the limit" in caplog.text and fetch(file).texts == {"note": "kept"}


def test_a_notebook_shows_charts_text_and_video_as_text(file):
    with metrana.init("run", store=file) as run:
        traces = {HOSTILE: np.ones((3, 1, 20)), "image": np.zeros((3, 1, 4, 4, 3), np.uint8)}
        options = {"traces": traces, "attributes": {HOSTILE: HOSTILE}}
        run.log_rollout([[1], [np.nan], [3]], [[0], [0], [1]], rl_step=0, time_axis=0, **options)
        run.log_text(HOSTILE, HOSTILE, env_id="env-0")
        run.log_video("camera", shades(2), env_id="env-0")
    shown = fetch(file)._repr_html_()
    assert "<script" not in shown and shown.count("&lt;script") == 6
    assert (shown.count("<svg"), shown.count("<video"), shown.count("red: NaN or infinite")) == (2, 1, 1)
    assert "8 of 20 components" in shown and "uint8 [3, 4, 4, 3]" in shown
