/** A position that several charts, a video and texts follow without being drawn again. */
export class Cursor {
  at = null;
  #pinned = null;
  #followers = new Map();

  /** `follow(at, source)` is called now, and at each move for as long as `element` is on the page. */
  watch(element, follow) {
    this.#followers.set(element, follow);
    follow(this.at);
  }

  /** Where it rests while nothing points elsewhere. */
  pin(at) {
    if (at === this.#pinned) return;
    this.#pinned = at;
    this.move(at);
  }

  /** null returns it to where it is pinned. */
  move(at, source) {
    this.at = at ?? this.#pinned;
    for (const [element, follow] of this.#followers) {
      if (element.isConnected) follow(this.at, source);
      else this.#followers.delete(element);
    }
  }
}
