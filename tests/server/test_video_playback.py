"""A stored video, as the server sends it, in a real browser."""

import numpy as np
import pytest

import metrana
from tests.support.browser import serving

pytestmark = pytest.mark.slow

# On a busy machine `seeked` can come while the element still holds no frame, which draws as black, or the first one.
# `requestVideoFrameCallback` can then miss the one frame of a paused video, so this waits for the frame itself.
SEEK = """async (episode) => {
  const { signed } = await import("./portal/api.js");
  const headers = {"Content-Type": "application/json"};
  const answer = await fetch(signed("v1/rl-episode:get"), {method: "POST", headers, body: JSON.stringify(episode)});
  const video = document.body.appendChild(document.createElement("video"));
  const until = (event) => new Promise((done, fail) => {
    video.addEventListener(event, done);
    video.onerror = () => fail(new Error(video.error.message));
  });
  video.src = signed((await answer.json()).videos[0].url);
  await until("loadeddata");
  video.currentTime = 1.55;
  await until("seeked");
  const soughtFrame = () => {
    try {
      const frame = new VideoFrame(video);
      return frame.timestamp > 0 ? frame : frame.close();
    } catch (error) {
      if (error.name !== "InvalidStateError") throw error;
    }
  };
  const deadline = performance.now() + 60_000;
  let frame;
  while (!(frame = soughtFrame())) {
    if (performance.now() > deadline) throw new Error("the sought frame never came");
    await new Promise(requestAnimationFrame);
  }
  const canvas = document.createElement("canvas").getContext("2d");
  canvas.drawImage(frame, 0, 0);
  return [video.duration, frame.timestamp / 1e6, canvas.getImageData(5, 5, 1, 1).data[0]];
}"""


def test_a_real_browser_plays_and_seeks(browser, tmp_path):
    episode, store = {"run": "a run & more", "environment": "env-0", "episode": "0"}, tmp_path / "metrana.db"
    with metrana.init(episode["run"], store=store) as run:
        frames = (np.full((32, 32, 3), 10 * index, np.uint8) for index in range(20))
        run.log_video("camera", frames, env_id="env-0", episode=0, fps=10)
    with serving(store) as link, browser.new_page() as page:
        page.goto(link)
        assert page.evaluate(SEEK, episode) == [2, pytest.approx(1.5), pytest.approx(150, abs=4)]
