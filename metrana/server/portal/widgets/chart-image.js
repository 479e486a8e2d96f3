// A chart as a PNG file, with its title and legend.

import { h, save } from "../dom.js";
import { token } from "../theme.js";

const MARGIN = 14;
const LINE_HEIGHT = 18;

export function savePng(plot, title, lines) {
  const [width, height] = [plot.clientWidth, plot.clientHeight];
  const canvas = h("canvas");
  const context = canvas.getContext("2d");
  const font = `12px ${token("font")}`;
  context.font = font;
  let [x, y] = [MARGIN, MARGIN + 2 * LINE_HEIGHT];
  const entries = lines.map(({ label, color }) => {
    const room = context.measureText(label).width + 30;
    if (x > MARGIN && x + room > width) [x, y] = [MARGIN, y + LINE_HEIGHT];
    x += room;
    return { label, color, left: x - room, bottom: y };
  });
  const scale = plot.width / width;
  Object.assign(canvas, { width: plot.width, height: (y + height + MARGIN) * scale });
  context.scale(scale, scale);
  context.fillStyle = token("surface");
  context.fillRect(0, 0, canvas.width, canvas.height);
  Object.assign(context, { fillStyle: token("text"), font: `600 14px ${token("font")}` });
  context.fillText(title, MARGIN, MARGIN + LINE_HEIGHT - 4);
  context.font = font;
  for (const { label, color, left, bottom } of entries) {
    context.fillStyle = color;
    context.fillRect(left, bottom - 13, 9, 9);
    context.fillStyle = token("muted");
    context.fillText(label, left + 14, bottom - 4);
  }
  context.drawImage(plot, 0, y + 4, width, height);
  canvas.toBlob((image) => save(image, `${title}.png`));
}
