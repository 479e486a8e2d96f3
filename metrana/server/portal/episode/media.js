// An episode's videos and texts, which follow the cursor.

import { signed } from "../api.js";
import { h } from "../dom.js";
import { integer } from "../format.js";
import { go } from "../state.js";

/** The first and the last step of the episode, among its series and traces. */
function stepsOf({ series, traces }) {
  const ends = [
    ...series.flatMap(({ envSteps }) => [envSteps[0], envSteps.at(-1)]),
    ...traces.flatMap(({ firstStep, lastStep }) => [firstStep, lastStep]),
  ].map(Number);
  return ends.length ? [Math.min(...ends), Math.max(...ends)] : null;
}

/** A video of the whole episode and the cursor move each other. Its frames are spread evenly over the steps. */
function player({ name, url, fps, frames, envStep }, steps, cursor) {
  const video = h("video", { src: signed(url), controls: true, muted: true, preload: "auto", "aria-label": name });
  const caption = h(
    "figcaption",
    {},
    envStep == null ? `${name}; point at it to play` : `${name}, at step ${integer(Number(envStep))}`,
  );
  if (envStep == null && steps) {
    // A paused video's controls would cover the frame that the cursor has sought.
    Object.assign(video, { controls: false, tabIndex: 0 });
    for (const type of ["pointerenter", "focus"]) video.addEventListener(type, () => (video.controls = true));
    for (const type of ["mouseleave", "blur"]) video.addEventListener(type, () => (video.controls = false));
    const [first, last] = steps;
    // One frame more than steps is the picture after the last.
    const perStep = Number(frames) === last - first + 2 ? 1 : Number(frames) / (last - first + 1);
    let sought = null;
    const seek = (at, source) => {
      if (at == null || source === video || !video.paused || !video.readyState) return;
      video.currentTime = (Math.floor((Math.min(at, last) - first) * perStep) + 0.5) / fps;
      sought = video.currentTime;
    };
    const lead = () => {
      if (Math.abs(video.currentTime - (sought ?? -1)) * fps < 0.25) return;
      cursor.move(Math.min(last, first + Math.floor((video.currentTime * fps) / perStep)), video);
    };
    const play = () => {
      lead();
      if (!video.paused && video.isConnected) requestAnimationFrame(play);
    };
    video.addEventListener("play", play);
    video.addEventListener("seeked", lead);
    video.addEventListener("loadedmetadata", () => seek(cursor.at));
    cursor.watch(video, seek);
  }
  return h("figure.video", {}, video, caption);
}

function textList(texts, cursor) {
  // A prompt is read before what answers it.
  const order = ({ name, envStep }) => (envStep == null ? (name.startsWith("prompt") ? -2 : -1) : Number(envStep));
  const sorted = texts.toSorted((a, b) => order(a) - order(b));
  const blocks = sorted.map(({ name, envStep, text }) => {
    const pick = envStep == null ? {} : { onclick: () => go({ step: Number(envStep), of: null }, { replace: true }) };
    const caption = envStep == null ? name : `${name}, step ${integer(Number(envStep))}`;
    return h("div.text", pick, h("small", {}, caption), h("pre", {}, text));
  });
  const element = h("div.texts", {}, blocks);
  cursor.watch(element, (at) => {
    const latest = at == null ? -1 : order(sorted.findLast((each) => order(each) <= at) ?? sorted[0]);
    const marked = blocks.filter((_, index) => latest >= 0 && latest <= at && order(sorted[index]) === latest);
    for (const block of blocks) block.ariaCurrent = marked.includes(block) ? "true" : null;
    if (marked.length) element.scrollTop = marked[0].offsetTop - element.clientHeight / 3;
  });
  return element;
}

/** The `texts` of a `FetchedEpisode`, of which each is a string, or one for each step, as a list. */
const listedTexts = (texts) =>
  Object.entries(texts).flatMap(([name, held]) =>
    typeof held === "string"
      ? { name, text: held }
      : Object.entries(held).map(([step, text]) => ({ name, envStep: step === "None" ? null : step, text })),
  );

/** `contents` has the address of each video, which the player streams. */
export function showMedia(panel, contents, place, cursor) {
  const { videos } = contents;
  const [names, steps] = [[...new Set(contents.texts.map(({ name }) => name))], stepsOf(contents)];
  const draw = ({ value }) => {
    const texts = listedTexts(value.texts).filter(({ name }) => names.includes(name));
    const players = videos.map((video) => player(video, steps, cursor));
    return {
      subtitle: `of ${place.environment}, episode ${integer(place.episode)}`,
      content: h("div.media", {}, players, texts.length > 0 && textList(texts, cursor)),
    };
  };
  const title = [videos.length && "Video", names.length && (videos.length ? "text" : "Text")]
    .filter(Boolean)
    .join(" and ");
  const call = ["fetch_episode", { ...place, traces: false }];
  return panel.show({ title, call, depends: [videos, names, steps], draw });
}
