/**
 * Runs one call of `work` at a time, and of those made meanwhile only the newest, so that scrubbing cannot queue up
 * queries. Every call resolves once there is nothing left to do.
 */
export function newestOnly(work) {
  let [next, working] = [null, null];
  async function drain() {
    try {
      while (next) {
        const args = next;
        next = null;
        await work(...args);
      }
    } finally {
      working = null;
    }
  }
  return (...args) => {
    next = args;
    return (working ??= drain());
  };
}
